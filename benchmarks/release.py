"""The working tree's speed against a release's: release.py 1d12c51"""

import argparse
import contextlib
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import HERE, NEAR_FREE, bindings, compare, finish, learning_flags, start, train

READER = """
import sys, time, batch_rl
batches = batch_rl.open_dataset(sys.argv[1]).batches(seed=0)
next(batches)
began = time.perf_counter()
for _ in range(10_000):
    next(batches)
print(10_000 / (time.perf_counter() - began))
"""
STEPS = "train_steps_per_second"


def cases(root: Path) -> dict[str, tuple[str, Callable[[Path], float]]]:
    """By title, a unit and a function that measures the batch_rl in a given folder."""
    folders = (root / str(number) for number in itertools.count())
    data = root / "data"
    train(data, *learning_flags("Breakout", 10_000, "random.gin"))

    def online(metric: str, *flags: str) -> Callable[[Path], float]:
        return lambda source: train(next(folders), *flags, source=source)[metric]

    def offline(config: str, steps: int, *flags: str) -> Callable[[Path], float]:
        plan = bindings(
            "Runner.num_iterations=2", f"Runner.training_steps={steps}", "Runner.evaluation_steps=0"
        )
        flags = (f"--gin_files=configs/offline/{config}", f"--replay_dir={data}", *plan, *flags)
        return lambda source: train(next(folders), *flags, offline=True, source=source)["updates_per_second"]

    def reader(source: Path) -> float:
        return float(finish(start(["-c", READER, data], source=source)))

    def start_up(source: Path) -> float:
        began = time.perf_counter()
        finish(
            start(
                ["-m", "batch_rl.baselines.train", "--gin_files=configs/dqn.gin", "--dry_run"], source=source
            )
        )
        return 60 / (time.perf_counter() - began)

    prioritised = bindings("Agent.replay_scheme='prioritized'")
    evaluation = bindings("Runner.num_iterations=1", "Runner.evaluation_steps=24000")
    return {
        "Training, Pong": ("steps/s", online(STEPS, *learning_flags("Pong", 3000))),
        "Training, Breakout, prioritised": (
            "steps/s",
            online(STEPS, *learning_flags("Breakout", 3000), *prioritised),
        ),
        "Evaluation, Pong": (
            "steps/s",
            online("eval_steps_per_second", *learning_flags("Pong", 1), *evaluation),
        ),
        "Host ceiling, one emulator": (
            "steps/s",
            online(STEPS, *learning_flags("Pong", 15_000, "dqn.gin"), *NEAR_FREE),
        ),
        "Host ceiling, 16 emulators": (
            "steps/s",
            online(STEPS, *learning_flags("Pong", 24_000, "dqn_fast.gin"), *NEAR_FREE),
        ),
        "Host ceiling, offline": ("updates/s", offline("dqn.gin", 24_000, *NEAR_FREE)),
        "Offline CQL": ("updates/s", offline("cql.gin", 1600)),
        "Reading": ("batches/s", reader),
        "Starting up": ("dry runs/minute", start_up),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release")
    parser.add_argument("--only", default="", help="measure the cases whose title has this text")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    command = [HERE.parent / "scripts/checkout.sh", flags.commit]
    release = subprocess.check_output(
        command, env={**os.environ, "PYTHON": sys.executable}, text=True
    ).strip()
    sources = {flags.commit: Path(release), "the working tree": HERE.parent}
    # In a checkout, the emulator workers of 0.1.2 would import that checkout's batch_rl.
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        for title, (unit, measure) in cases(Path(root)).items():
            if flags.only.lower() in title.lower():
                sides = {name: functools.partial(measure, source) for name, source in sources.items()}
                compare(title, unit, sides, flags.repeats, in_turns=True)


if __name__ == "__main__":
    main()
