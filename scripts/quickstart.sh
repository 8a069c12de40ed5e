#!/usr/bin/env bash
# Installs batch_rl into .venv, logs a small Breakout dataset, and trains an offline agent on it.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
install ""

data=data/quickstart/Breakout/1
run=runs/quickstart/Breakout/1

printf '\n== 1. DQN plays Breakout, and every step is logged\n'
.venv/bin/batch-rl train --base_dir=$data --gin_files=configs/quickstart.gin --game=Breakout --seed=1

printf '\n== 2. What it wrote\n'
.venv/bin/batch-rl inspect $data

printf '\n== 3. CQL learns from that data alone\n'
.venv/bin/batch-rl train-offline --base_dir=$run --replay_dir=$data --gin_files=configs/offline/cql.gin \
    --gin_bindings=Runner.{num_iterations=2,training_steps=2000,evaluation_steps=1000,max_steps_per_episode=500}

cat <<TEXT

The dataset is in $data, and the offline run in $run.
These runs are far too short to play well. Try next, after \`source .venv/bin/activate\`:

  batch-rl report data/quickstart runs/quickstart        a page of curves, in report.html
  batch-rl render $data            an episode as a colour GIF
  batch-rl bench --gin_files=configs/dqn.gin             how long a full run would take here
  batch-rl launch --root=data/laptop --games=Breakout --gin_files=configs/laptop.gin    five real seeds
TEXT
