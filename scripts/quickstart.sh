#!/usr/bin/env bash
# Installs batch_rl into .venv, logs a small dataset, and then teaches an offline agent Pong from the shipped sample.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
install ""
export PATH="$PWD/.venv/bin:$PATH"

own=data/quickstart/Breakout/1
sample=data/expert_pong
run=runs/quickstart/Pong/1
played=runs/quickstart_played

printf '\n== 1. DQN starts to learn Breakout, and every step is logged\n'
batch-rl train --base_dir=$own --gin_files=configs/quickstart.gin --game=Breakout --seed=1
batch-rl inspect $own

printf '\n== 2. The frames of 200,000 steps of expert Pong are rebuilt from their actions\n'
[ -d $sample ] || cp -R samples/expert_pong $sample
batch-rl rebuild $sample

printf '\n== 3. An agent learns from that data alone, by behaviour cloning\n'
batch-rl train-offline --base_dir=$run --replay_dir=$sample --seed=1 \
    --gin_files=configs/offline/{bc,quick}.gin --gin_bindings=Runner.training_steps=60000

printf '\n== 4. It plays. A game of Pong scores from -21 to 21\n'
python examples/constant_actions.py Pong
batch-rl evaluate $run --episodes=8 --epsilon=0.01
batch-rl collect $run $played --steps=1 --num_envs=1 --epsilon=0.01 >/dev/null
batch-rl render $played --max_steps=1500 --output=runs/quickstart.gif

cat <<TEXT

Open runs/quickstart.gif to watch the agent, which is the green paddle. Try next, after \`source .venv/bin/activate\`:

  batch-rl report data/quickstart runs/quickstart        a page of curves, in report.html
  batch-rl train --base_dir=data/expert/Breakout/1 --gin_files=configs/expert.gin --game=Breakout --seed=1    expert data of your own
  batch-rl bench --gin_files=configs/dqn.gin             how long a run of the 2019 protocol would take here
TEXT
