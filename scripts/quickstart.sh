#!/usr/bin/env bash
# Installs batch_rl into .venv, teaches an offline agent Pong from a shipped dataset, and then logs a small dataset.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
install ""
export PATH="$PWD/.venv/bin:$PATH"

run=runs/quickstart/Pong/1
played=runs/quickstart_played
own=data/quickstart/Breakout/1

printf '\n== 1. An agent learns from 200,000 steps of expert Pong alone, by behaviour cloning\n'
batch-rl train-offline --base_dir=$run --replay_dir=pong-expert --subset=40% --seed=1 \
    --gin_files=configs/offline/{bc,quick}.gin --gin_bindings=Runner.training_steps=60000

printf '\n== 2. It plays. A game of Pong scores from -21 to 21, and a score above 0 is a win\n'
batch-rl evaluate $run --episodes=8 --epsilon=0.01
batch-rl collect $run $played --steps=1 --num_envs=1 --epsilon=0.01 >/dev/null
batch-rl render $played --max_steps=1500 --output=runs/quickstart.gif

printf '\n== 3. Data of your own: DQN starts to learn Breakout, and every step is logged\n'
batch-rl train --base_dir=$own --gin_files=configs/quickstart.gin --game=Breakout --seed=1
batch-rl inspect $own

cat <<TEXT

Open runs/quickstart.gif to watch the agent, which is the green paddle. Try next, after \`source .venv/bin/activate\`:

  batch-rl datasets                                      the other datasets that come with batch_rl
  batch-rl report data/quickstart runs/quickstart        a page of curves, in report.html
  batch-rl train --base_dir=data/expert/Breakout/1 --gin_files=configs/expert.gin --game=Breakout --seed=1    expert data of your own
  batch-rl bench --gin_files=configs/dqn.gin             how long a run of the 2019 protocol would take here
TEXT
