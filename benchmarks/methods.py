"""The time of an update with the other methods and parts, as a ratio to DQN's, beside each run's own estimate."""

import argparse
import contextlib
import re
import statistics
import time

import numpy as np

from batch_rl.config.load import load_config
from batch_rl.system.gpus import jax_environment
from batch_rl.training.offline import OfflineTrainer
from batch_rl.training.trainer import RunPaths

CASES = {
    "DQN with Adam": ("dqn_adam",),
    "AdamW": ("dqn_adam", "Optimizer.name='adamw'"),
    "Munchausen DQN": ("munchausen",),
    "DR3": ("offline/dr3",),
    "Rainbow": ("rainbow",),
    "Random shifts": ("dqn_adam", "Agent.augment=@random_shift"),
    "RAdam": ("dqn_adam", "Optimizer.name='radam'"),
    "Adam with clipping": ("dqn_adam", "Optimizer.max_grad_norm=10"),
    "Full Rainbow": ("full_rainbow",),
    "DQN on plain XLA": ("dqn_adam", "Runner.compute_path='xla'"),
    "ImpalaTorso": ("dqn_adam", "Agent.torso=@ImpalaTorso"),
    "IQN": ("iqn",),
}


class Timed:
    """A learner, and batches that were drawn beforehand."""

    def __init__(self, data: str, config: str, *bindings: str):
        offline = ["Agent.replay_scheme='uniform'", "Environment.game_name=None", "Runner.evaluation_steps=0"]
        trainer = OfflineTrainer(
            load_config([f"configs/{config}.gin"], [*bindings, *offline], offline=True),
            RunPaths(replay_dirs=[data]),
        )
        self.estimate = "".join(re.findall(r"estimated (\S+) times", " ".join(trainer.notes)))
        rng = np.random.default_rng(0)
        with contextlib.closing(trainer):
            self._batches = [trainer.source.draw(rng, 1).gather.result() for _ in range(64)]
        self._learner = trainer._learner
        self._learner.initialise()
        self._updates = 0
        self.milliseconds(0)  # Compiles.

    def milliseconds(self, seconds: float) -> float:
        began, before = time.perf_counter(), self._updates
        while self._updates < before + 2 or time.perf_counter() - began < seconds:
            self._updates += 1
            self._learner.learn(self._batches[self._updates % len(self._batches)], [4 * self._updates])
            self._learner.wait()
        return 1000 * (time.perf_counter() - began) / (self._updates - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a run of an Atari game")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    with jax_environment():
        base = Timed(flags.data, *CASES["DQN with Adam"])
        print(f"{'':22}{'ms':>8}  times DQN's       estimate")
        for name, case in CASES.items():
            timed = Timed(flags.data, *case)
            rounds = [(base.milliseconds(1), timed.milliseconds(1.5)) for _ in range(flags.repeats)]
            ratios = [own / dqn for dqn, own in rounds]
            spread = f"{statistics.median(ratios):.1f} ({min(ratios):.1f}-{max(ratios):.1f})"
            print(
                f"{name:22}{statistics.median(own for _, own in rounds):8.1f}  {spread:18}{timed.estimate}",
                flush=True,
            )


if __name__ == "__main__":
    main()
