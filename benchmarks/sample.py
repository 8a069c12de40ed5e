"""Offline updates and reading on two shards of `pong-expert`, beside random play of the same game.

The kernels and the compression both skip what frames have in common, and skilled play has less in common.
"""

import argparse
import functools
import itertools
import tempfile
from pathlib import Path
from typing import Any

from common import bindings, compare, finish, start, train
from peers import timed

import batch_rl


def read_rate(folder: Path, **options: Any) -> float:
    """Batches per second. `options` are those of `open_dataset`."""
    return timed(functools.partial(next, batch_rl.open_dataset(folder, **options).batches(32, seed=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        data = {"random play": root / "random", "expert play": root / "expert"}
        finish(start(["-m", "batch_rl", "derive", "pong-expert", data["expert play"], "--subset=shards:0-1"]))
        once = bindings("Runner.num_iterations=1", "Runner.training_steps=20000")
        train(data["random play"], "--gin_files=configs/random.gin", "--game=Pong", *once)
        folders = (root / str(number) for number in itertools.count())

        def update_rate(folder: Path, path: str, steps: int) -> float:
            """Of the second iteration, which compiles nothing."""
            runner = {
                "num_iterations": 2,
                "training_steps": steps,
                "evaluation_steps": 0,
                "compute_path": path,
            }
            flags = bindings(*(f"Runner.{key}={value}" for key, value in runner.items()))
            flags += ["--gin_files=configs/offline/dqn.gin", f"--replay_dir={folder}"]
            return train(next(folders), *flags, offline=True)["updates_per_second"]

        sides = {"plain XLA, expert play": functools.partial(update_rate, data["expert play"], "xla", 400)}
        sides |= {
            f"kernels, {kind}": functools.partial(update_rate, at, "sparse", 2000)
            for kind, at in data.items()
        }
        compare("Offline DQN on Pong", "updates/s", sides, repeats)
        readers = {kind: functools.partial(read_rate, folder) for kind, folder in data.items()}
        readers["expert play, decoded in memory"] = functools.partial(
            read_rate, data["expert play"], preload="decoded"
        )
        compare("Reading Pong", "batches/s", readers, repeats)
        for kind, folder in data.items():
            size = sum(path.stat().st_size for path in folder.glob("replay_logs/*observation*"))
            print(f"{kind}: {size / batch_rl.open_dataset(folder).num_steps:.0f} bytes per frame")


if __name__ == "__main__":
    main()
