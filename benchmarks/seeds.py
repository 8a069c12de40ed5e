"""Five seeds at once against one run on the whole machine, and `batch-rl status` on 300 runs."""

import argparse
import dataclasses
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from common import EPISODE_STEPS, WARM_UP_STEPS, bindings, compare, finish, start

from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import read_status
from batch_rl.storage.manifest import read_manifest, write_manifest

FLAGS = [
    "--games=Breakout",
    "--gin_files=configs/dqn_adam.gin",
    *bindings(
        f"Agent.min_replay_history={WARM_UP_STEPS}",
        "Agent.epsilon_decay_period=0",
        f"Runner.max_steps_per_episode={EPISODE_STEPS}",
    ),
]


def marks(root: Path, seeds: int, launcher: subprocess.Popen[str]) -> list[tuple[float, int]]:
    assert launcher.poll() is None, launcher.communicate()
    statuses = [read_status(RunFolder(root / f"Breakout/{seed}")) for seed in range(1, seeds + 1)]
    return [(status.progress_time, status.steps_in_iteration) if status else (0, 0) for status in statuses]


def summed_rate(root: Path, seeds: int, memories: list[float]) -> float:
    """Over 15 seconds in which every run is learning."""
    command = [
        "-m",
        "batch_rl",
        "launch",
        f"--root={root}",
        f"--seeds=1-{seeds}",
        f"--max_parallel={seeds}",
        *FLAGS,
    ]
    with start(command) as launcher:
        while min(steps for _, steps in marks(root, seeds, launcher)) < WARM_UP_STEPS + 100:
            time.sleep(1)
        before = marks(root, seeds, launcher)
        time.sleep(15)
        after = marks(root, seeds, launcher)
        family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
        memories.append(sum(process.memory_info().rss for process in family) / 1e9)
        launcher.terminate()
        launcher.communicate()
    return sum((b[1] - a[1]) / (b[0] - a[0]) for a, b in zip(before, after, strict=True))


def time_status(root: Path) -> None:
    """On 300 copies of a run of 200 iterations."""
    model = RunFolder(root / "model")
    tiny = bindings("Runner.num_iterations=1", "Runner.training_steps=1", "Runner.evaluation_steps=0")
    finish(
        start(
            [
                "-m",
                "batch_rl.baselines.train",
                f"--base_dir={model.root}",
                "--gin_files=configs/dqn.gin",
                *tiny,
            ]
        )
    )
    manifest, record = read_manifest(model), json.loads(model.metrics.read_text())
    shards = tuple(dataclasses.replace(manifest.shards[0], index=index) for index in range(200))
    write_manifest(
        model, dataclasses.replace(manifest, shards=shards, iterations=200, planned_iterations=200)
    )
    model.metrics.write_text("".join(json.dumps({**record, "iteration": i}) + "\n" for i in range(200)))
    for path in (path for index in range(200) for path in model.shard_files(index)):
        path.touch()  # `status` reads only their names.
    for game, seed in itertools.product(range(60), range(5)):
        shutil.copytree(model.root, root / f"many/{game}/{seed}", copy_function=os.link)
    began = time.perf_counter()
    summary = finish(start(["-m", "batch_rl", "status", root / "many"])).splitlines()[-1]
    print(f"batch-rl status: {summary} in {time.perf_counter() - began:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        folders = (Path(root, str(number)) for number in itertools.count())
        memories: list[float] = []
        sides = {
            "one run, the whole machine": lambda: summed_rate(next(folders), 1, []),
            "five seeds at once, summed": lambda: summed_rate(next(folders), 5, memories),
        }
        compare("Breakout", "steps/s", sides, flags.repeats)
        print(
            f"  Five seeds and the launcher hold {max(memories):.2f} GB (summed RSS), before their replays fill"
        )
        time_status(Path(root))


if __name__ == "__main__":
    main()
