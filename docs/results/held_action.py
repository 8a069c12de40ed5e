"""Prints the returns of holding one action in Breakout, at epsilon 0.01: held_action.py DATASET LEFT|RIGHT."""

import json
import sys

import numpy as np

import batch_rl


def main(dataset: str, name: str) -> None:
    env, rng = batch_rl.make_env(batch_rl.open_dataset(dataset)), np.random.default_rng(0)
    held = ["NOOP", "FIRE", "RIGHT", "LEFT"].index(name)
    returns, lengths = [], []
    for seed in range(30):
        env.reset(seed=seed)
        rewards, over = [], False
        while not over:
            _, reward, terminated, truncated, _ = env.step(
                int(rng.integers(4)) if rng.random() < 0.01 else held
            )
            rewards.append(float(reward))
            over = terminated or truncated
        returns.append(sum(rewards))
        lengths.append(len(rewards))
    print(json.dumps({"policy": f"hold {name}", "returns": returns, "lengths": lengths}))


if __name__ == "__main__":
    main(*sys.argv[1:])
