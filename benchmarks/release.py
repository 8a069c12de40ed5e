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
from collections.abc import Callable
from pathlib import Path

from common import HERE, NEAR_FREE, bindings, compare, finish, learning_flags, peak_bytes, start, train

READER = """
import sys, time, batch_rl
from concurrent.futures import ThreadPoolExecutor
folder, preload, threads = sys.argv[1], sys.argv[2] == "decoded", int(sys.argv[3])
data = batch_rl.open_dataset(folder, preload=preload and "decoded")
def read(seed):
    began = time.perf_counter()
    for count, _ in enumerate(data.batches(seed=seed), 1):
        if (seconds := time.perf_counter() - began) > 10:
            return count / seconds
list(zip(range(300), (batch.action for batch in data.batches(seed=99))))  # Loads the index of each shard.
with ThreadPoolExecutor(threads) as pool:
    print(sum(pool.map(read, range(threads))))
"""
LINKER = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from reading import RunFolder, linked_run
linked_run(*(RunFolder(pathlib.Path(folder)) for folder in sys.argv[2:]), 10**7)
"""
TREE = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from games import RunFolder, build_tree
build_tree(RunFolder(pathlib.Path(sys.argv[2])), pathlib.Path(sys.argv[3]))
"""
GAMES_READER = """
import sys, time, batch_rl
folder, subset, *game = sys.argv[1:]
games = batch_rl.open_games(folder).subset(subset)
batches = (games[game[0]] if game else games).batches()
list(zip(range(100), batches))
began = time.perf_counter()
for count, _ in enumerate(batches, 1):
    if (seconds := time.perf_counter() - began) > 10:
        break
print(count / seconds)
"""
MAIN_THREAD = """
import sys, time, batch_rl
folder, config, game, *bindings = (argument.split("=", 1)[-1] for argument in sys.argv[1:])
seconds = []
metrics = batch_rl.train(
    folder, gin_files=config, gin_bindings=bindings, game=game, seed=0,
    on_iteration=lambda _: seconds.append(time.thread_time()),
)
print(metrics[1]["train_steps"] / (seconds[1] - seconds[0]))
"""
GAMES = ("Pong", "Breakout", "Riverraid")
BY_CPU_TIME = "steps per CPU second"
MEMORY = "MB"
OPTIMISERS = {"RMSProp": "dqn.gin", "Adam": "dqn_adam.gin"}

Measure = Callable[[Path], float]  # A rate of the batch_rl that is in a folder.
# A unit, and a function that makes any data and returns the measure.
Case = tuple[str, Callable[[], Measure]]


@functools.cache
def random_play(root: Path, release: Path, game: str) -> Path:
    """The release makes all the data, since only its format is known to both sides."""
    train(root / game, *learning_flags(game, 10_000, "random.gin"), source=release)
    return root / game


def read(data: Path, source: Path, preload: str = "no", threads: int = 1) -> float:
    return float(finish(start(["-c", READER, data, preload, threads], source=source)))


def start_up(source: Path) -> float:
    began = time.perf_counter()
    finish(
        start(["-m", "batch_rl.baselines.train", "--gin_files=configs/dqn.gin", "--dry_run"], source=source)
    )
    return 60 / (time.perf_counter() - began)


def cases(root: Path, release: Path) -> dict[str, Case]:
    data = functools.partial(random_play, root, release)
    folders = (root / str(number) for number in itertools.count())

    def rate(metric: str, *flags: str, offline: bool = False) -> Measure:
        return lambda source: train(next(folders), *flags, offline=offline, source=source)[metric]

    def online(*flags: str, metric: str = "train_steps_per_second") -> Case:
        return "steps/s", lambda: rate(metric, *flags)

    def main_thread(*flags: str) -> Case:
        def measure(source: Path) -> float:
            arguments = ["-c", MAIN_THREAD, next(folders), *flags, *NEAR_FREE]
            return float(finish(start(arguments, source=source)).split()[-1])

        return BY_CPU_TIME, lambda: measure

    def memory(*flags: str) -> Case:
        def measure(source: Path) -> float:
            command = ["-m", "batch_rl.baselines.train", f"--base_dir={next(folders)}", "--seed=0", *flags]
            return peak_bytes(start(command, source=source), "pss") / 1e6

        return MEMORY, lambda: measure

    def offline(config: str, steps: int, *flags: str) -> Case:
        plan = bindings(
            "Runner.num_iterations=2", f"Runner.training_steps={steps}", "Runner.evaluation_steps=0"
        )

        def prepare() -> Measure:
            files = f"--gin_files=configs/offline/{config}", f"--replay_dir={data('Breakout')}"
            return rate("updates_per_second", *files, *plan, *flags, offline=True)

        return "updates/s", prepare

    def reader(game: str, preload: str = "no") -> Case:
        return "batches/s", lambda: functools.partial(read, data(game), preload=preload)

    def first_reader() -> Measure:
        """In so large a dataset, nine reads in ten are the first of their block, which checks its CRC."""
        large = next(folders)
        finish(start(["-c", LINKER, release / "benchmarks", data("Breakout"), large], source=release))
        return functools.partial(read, large)

    @functools.cache
    def tree() -> Path:
        finish(start(["-c", TREE, release / "benchmarks", data("Pong"), root / "tree"], source=release))
        return root / "tree"

    def games_reader(*selection: str) -> Case:
        def prepare() -> Measure:
            arguments = ["-c", GAMES_READER, tree(), *selection]
            return lambda source: float(finish(start(arguments, source=source)))

        return "batches/s", prepare

    prioritised = bindings("Agent.replay_scheme='prioritized'")
    evaluation = bindings("Runner.num_iterations=1", "Runner.evaluation_steps=24000")
    short_episodes = bindings("Runner.max_steps_per_episode=64")
    streamed = bindings("Runner.device_replay_gb=0")
    expert = release / "configs/expert.gin"  # The recipe may differ between releases, and the work must not.
    return {
        **{
            f"Training, {game}, {name}": online(*learning_flags(game, 3000, config))
            for game in (*GAMES, "Qbert")
            for name, config in OPTIMISERS.items()
        },
        "Expert, Pong": online(*learning_flags("Pong", 16_000, expert)),
        "Prioritised, Breakout": online(*learning_flags("Breakout", 3000), *prioritised),
        "Evaluation, Pong": online(*learning_flags("Pong", 1), *evaluation, metric="eval_steps_per_second"),
        "Main thread, one emulator": main_thread(*learning_flags("Pong", 15_000, "dqn.gin")),
        "Main thread, 16 emulators": main_thread(*learning_flags("Pong", 24_000, "dqn_fast.gin")),
        "Host ceiling, one emulator": online(*learning_flags("Pong", 15_000, "dqn.gin"), *NEAR_FREE),
        "Host ceiling, 16 emulators": online(*learning_flags("Pong", 24_000, "dqn_fast.gin"), *NEAR_FREE),
        "Host ceiling, offline": offline("dqn.gin", 480_000, *NEAR_FREE),
        "Host ceiling, streamed offline": offline("dqn.gin", 24_000, *NEAR_FREE, *streamed),
        "Offline CQL": offline("cql.gin", 1600),
        **{f"Reading files, {game}": reader(game) for game in GAMES},
        "Reading files, each block for the first time": ("batches/s", first_reader),
        **{f"Reading decoded, {game}": reader(game, "decoded") for game in GAMES},
        "Many games, all shards": games_reader("all"),
        "Many games, a shard of each run": games_reader("shards:199"),
        "Many games, one of them": games_reader("shards:199", "Pong"),
        "Memory, exact protocol": memory(*learning_flags("Pong", 2000, "dqn.gin")),
        "Memory, expert": memory(*learning_flags("Pong", 8000, expert)),
        "Memory, PQN": memory(*learning_flags("Pong", 8192, "pqn.gin"), *short_episodes),
        "Memory, accelerator path": memory(*learning_flags("Pong", 8000, "dqn_fast.gin"), *NEAR_FREE),
        "Starting up": ("dry runs/minute", lambda: start_up),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release")
    parser.add_argument("--only", default="", help="measure the cases whose title matches this pattern")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    command = [HERE.parent / "scripts/checkout.sh", flags.commit]
    built = subprocess.check_output(command, env={**os.environ, "PYTHON": sys.executable}, text=True)
    release = Path(built.strip())
    sources = {flags.commit: release, "the working tree": HERE.parent}
    # Outside any checkout, each side reads its own configs/.
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        for title, (unit, prepare) in cases(Path(root), release).items():
            if re.search(flags.only, title, re.IGNORECASE):
                measure = prepare()
                sides = {name: functools.partial(measure, source) for name, source in sources.items()}
                compare(
                    title,
                    unit,
                    sides,
                    flags.repeats,
                    in_turns=unit != MEMORY,
                    by_wall_time=unit != BY_CPU_TIME,
                )
        for game in GAMES:
            if re.search(flags.only, title := f"Reading on threads, {game}", re.IGNORECASE):
                measure = functools.partial(read, random_play(Path(root), release, game), HERE.parent)
                sides = {f"the working tree on {n}": functools.partial(measure, threads=n) for n in (1, 2)}
                compare(title, "batches/s", sides, flags.repeats, in_turns=True)


if __name__ == "__main__":
    main()
