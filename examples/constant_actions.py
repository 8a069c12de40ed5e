"""Scores each policy that holds one action, the least that an agent must beat."""

import argparse
import tempfile

import numpy as np

import batch_rl

EPSILON = 0.01  # In some games, nothing happens until a random action serves the ball.


def main(game: str, steps: int, sticky_actions: bool) -> None:
    spec = batch_rl.atari_environment(game, sticky_actions=sticky_actions)
    names = spec.action_names

    def hold(states: np.ndarray) -> np.ndarray:
        """Emulator i holds action i. Returns the probability of each action in each emulator."""
        return (1 - EPSILON) * np.eye(len(names)) + EPSILON / len(names)

    with tempfile.TemporaryDirectory() as folder:
        data = batch_rl.collect(hold, folder, game=spec, steps=steps, num_envs=len(names))
        held = np.array([np.bincount(episode.actions).argmax() for episode in data.episodes])
        for action, name in enumerate(names):
            returns = data.returns[held == action]
            print(f"Holding {name:14} mean return {returns.mean():8.1f}, episodes: {len(returns)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game")
    parser.add_argument("steps", nargs="?", type=int, default=10_000)
    parser.add_argument("--nosticky_actions", dest="sticky_actions", action="store_false")
    main(**vars(parser.parse_args()))
