"""Scores each policy that holds one action, the least that an agent must beat: constant_actions.py GAME [STEPS]"""

import sys
import tempfile

import numpy as np

import batch_rl

EPSILON = 0.01  # In some games, nothing happens until a random action serves the ball.


def main(game: str, steps: str = "10000") -> None:
    names = batch_rl.atari_environment(game).action_names

    def hold(states: np.ndarray) -> np.ndarray:
        """Emulator i holds action i. Returns the probability of each action in each emulator."""
        return (1 - EPSILON) * np.eye(len(names)) + EPSILON / len(names)

    with tempfile.TemporaryDirectory() as folder:
        data = batch_rl.collect(hold, folder, game=game, steps=int(steps), num_envs=len(names))
        held = np.array([np.bincount(episode.actions).argmax() for episode in data.episodes])
        for action, name in enumerate(names):
            returns = data.returns[held == action]
            print(f"Holding {name:14} mean return {returns.mean():8.1f}, episodes: {len(returns)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
