"""The working tree's speed against a release's: release.py 2af693c"""

import argparse
import contextlib
import functools
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from common import HERE, NEAR_FREE, bindings, compare, finish, learning_flags, start, train
from reading import linked_run

from batch_rl.storage.layout import RunFolder

READER = """
import sys, time, batch_rl
from concurrent.futures import ThreadPoolExecutor
folder, preload, threads = sys.argv[1], sys.argv[2] == "decoded", int(sys.argv[3])
try:
    data = batch_rl.open_dataset(folder, preload=preload and "decoded")
except batch_rl.UserError:  # 0.1.2 has no decoded form, and so reads from its own fastest one.
    data = batch_rl.open_dataset(folder, preload=True)
def read(seed):
    began = time.perf_counter()
    for count, _ in enumerate(data.batches(seed=seed), 1):
        if (seconds := time.perf_counter() - began) > 10:
            return count / seconds
list(zip(range(300), (batch.action for batch in data.batches(seed=99))))  # Loads the index of each shard.
with ThreadPoolExecutor(threads) as pool:
    print(sum(pool.map(read, range(threads))))
"""
STEPS = "train_steps_per_second"
GAMES = ("Pong", "Breakout", "Riverraid")
OPTIMISERS = {"RMSProp": "dqn.gin", "Adam": "dqn_adam.gin"}

Measure = Callable[[Path], float]  # A rate of the batch_rl that is in a folder.


@functools.cache
def random_play(root: Path, game: str) -> Path:
    train(root / game, *learning_flags(game, 10_000, "random.gin"))
    return root / game


def read(data: Path, source: Path, preload: str = "no", threads: int = 1) -> float:
    return float(finish(start(["-c", READER, data, preload, threads], source=source)))


def cases(root: Path) -> dict[str, tuple[str, Callable[[], Measure]]]:
    """By title, a unit and a function that prepares the measurement."""
    folders = (root / str(number) for number in itertools.count())

    def online(metric: str, *flags: str) -> Measure:
        return lambda source: train(next(folders), *flags, source=source)[metric]

    def offline(config: str, steps: int, *flags: str, newer: Sequence[str] = ()) -> Measure:
        """The release does not get the `newer` flags."""
        plan = bindings(
            "Runner.num_iterations=2", f"Runner.training_steps={steps}", "Runner.evaluation_steps=0"
        )
        flags = (
            f"--gin_files=configs/offline/{config}",
            f"--replay_dir={random_play(root, 'Breakout')}",
            *plan,
            *flags,
        )
        return lambda source: train(
            next(folders), *flags, *(newer if source == HERE.parent else ()), offline=True, source=source
        )["updates_per_second"]

    def reader(game: str, **options: Any) -> Measure:
        return functools.partial(read, random_play(root, game), **options)

    def first_reader() -> Measure:
        """In so large a dataset, nine reads in ten are the first of their block, which checks its CRC."""
        large = linked_run(RunFolder(random_play(root, "Breakout")), RunFolder(next(folders)), 10**7)
        return functools.partial(read, large)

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
    streamed = bindings("Runner.device_replay_gb=0")
    plans = {
        **{
            f"Training, {game}, {name}": ("steps/s", online, STEPS, *learning_flags(game, 3000, config))
            for game in GAMES
            for name, config in OPTIMISERS.items()
        },
        "Prioritised, Breakout": ("steps/s", online, STEPS, *learning_flags("Breakout", 3000), *prioritised),
        "Evaluation, Pong": (
            "steps/s",
            online,
            "eval_steps_per_second",
            *learning_flags("Pong", 1),
            *evaluation,
        ),
        "Host ceiling, one emulator": (
            "steps/s",
            online,
            STEPS,
            *learning_flags("Pong", 15_000, "dqn.gin"),
            *NEAR_FREE,
        ),
        "Host ceiling, 16 emulators": (
            "steps/s",
            online,
            STEPS,
            *learning_flags("Pong", 24_000, "dqn_fast.gin"),
            *NEAR_FREE,
        ),
        "Host ceiling, offline": ("updates/s", offline, "dqn.gin", 48_000, *NEAR_FREE),
        "Host ceiling, streamed offline": (
            "updates/s",
            functools.partial(offline, newer=streamed),
            "dqn.gin",
            24_000,
            *NEAR_FREE,
        ),
        "Offline CQL": ("updates/s", offline, "cql.gin", 1600),
        **{f"Reading files, {game}": ("batches/s", reader, game) for game in GAMES},
        "Reading files, each block for the first time": ("batches/s", first_reader),
        **{
            f"Reading decoded, {game}": ("batches/s", functools.partial(reader, preload="decoded"), game)
            for game in GAMES
        },
        "Starting up": ("dry runs/minute", lambda: start_up),
    }
    return {title: (unit, functools.partial(*plan)) for title, (unit, *plan) in plans.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release")
    parser.add_argument("--only", default="", help="measure the cases whose title matches this pattern")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    command = [HERE.parent / "scripts/checkout.sh", flags.commit]
    release = subprocess.check_output(
        command, env={**os.environ, "PYTHON": sys.executable}, text=True
    ).strip()
    sources = {flags.commit: Path(release), "the working tree": HERE.parent}
    # In a checkout, the emulator workers of 0.1.2 would import that checkout's batch_rl.
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        for title, (unit, prepare) in cases(Path(root)).items():
            if re.search(flags.only, title, re.IGNORECASE):
                measure = prepare()
                sides = {name: functools.partial(measure, source) for name, source in sources.items()}
                compare(title, unit, sides, flags.repeats, in_turns=True)
        for game in GAMES:
            if re.search(flags.only, title := f"Reading on threads, {game}", re.IGNORECASE):
                measure = functools.partial(read, random_play(Path(root), game), HERE.parent)
                sides = {f"the working tree on {n}": functools.partial(measure, threads=n) for n in (1, 2)}
                compare(title, "batches/s", sides, flags.repeats, in_turns=True)


if __name__ == "__main__":
    main()
