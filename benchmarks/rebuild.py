"""`batch-rl rebuild`, start-up included, against bare emulation on the same cores."""

import argparse
import functools
import shutil
import tempfile
import time
from pathlib import Path

from common import HERE, bare_emulation, compare, finish, start

import batch_rl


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
        sample, single = Path(root, "sample"), Path(root, "single")
        shutil.copytree(HERE.parent / "samples/expert_pong", sample)
        finish(start(["-m", "batch_rl", "derive", sample, single, "--subset=shards:0"]))
        sides = {
            "bare emulation, all cores": on_all_cores,
            "its first shard, as a run of its own": functools.partial(rebuild, single),
            "the sample": functools.partial(rebuild, sample),
        }
        compare("Rebuilding the sample of expert Pong", "steps/s", sides, flags.repeats)


if __name__ == "__main__":
    main()
