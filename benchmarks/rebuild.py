"""`batch-rl rebuild`, start-up included, against bare emulation on the same cores."""

import argparse
import functools
import shutil
import tempfile
import time
from pathlib import Path

from common import bare_emulation, compare, finish, start

import batch_rl
from batch_rl.storage.catalogue import CATALOGUE


def rebuild(run: Path) -> float:
    for frames in run.glob("replay_logs/*observation*"):
        frames.unlink()
    began = time.perf_counter()
    finish(start(["-m", "batch_rl", "rebuild", run]))
    return batch_rl.open_dataset(run).num_steps / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, bare_emulation("Pong") as (_, on_all_cores):
        whole, single = Path(root, "whole"), Path(root, "single")
        shutil.copytree(CATALOGUE / "pong-expert", whole)
        finish(start(["-m", "batch_rl", "derive", whole, single, "--subset=shards:0"]))
        sides = {
            "bare emulation, all cores": on_all_cores,
            "its first shard, as a run of its own": functools.partial(rebuild, single),
            "all of it": functools.partial(rebuild, whole),
        }
        compare("Rebuilding pong-expert", "steps/s", sides, flags.repeats)


if __name__ == "__main__":
    main()
