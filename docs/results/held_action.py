"""Prints the returns of holding one action in Breakout, at epsilon 0.01: held_action.py DATASET LEFT|RIGHT."""

import json
import sys

import numpy as np

import batch_rl


def main(dataset: str, name: str) -> None:
    spec = batch_rl.open_dataset(dataset).environment
    env, rng = batch_rl.make_env(spec), np.random.default_rng(0)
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
    setting = {"policy": f"hold {name}", "sticky_actions": spec.sticky_probability > 0}
    print(json.dumps({**setting, "returns": returns, "lengths": lengths}))


if __name__ == "__main__":
    main(*sys.argv[1:])
