"""A full million-step replay of Seaquest: memory, checkpoint size, time per step, and conversions of it."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from common import bindings, compare, finish, peak_bytes, start

from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import read_status

SHARD_STEPS = 250_000


def peak_memory(*arguments: object) -> str:
    """Runs a command, and describes the largest sum of its processes' RSS."""
    began = time.perf_counter()
    peak = peak_bytes(start(arguments))
    return f"{peak / 1e6:,.0f} MB at most, {time.perf_counter() - began:.0f} s"


def size(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def fill(root: Path) -> None:
    """Random play until the replay is full, and learning from then on: a run of 1M steps, and one of 20,000."""
    for name, iterations, steps in (("full", 4, SHARD_STEPS), ("small", 1, 20_000)):
        plan = bindings(
            f"Runner.num_iterations={iterations}",
            f"Runner.training_steps={steps}",
            f"Agent.min_replay_history={iterations * steps - 2_000}",
            "Runner.evaluation_steps=0",
        )
        folder = root / name / "Seaquest/1"
        peak = peak_memory(
            "-m",
            "batch_rl.baselines.train",
            f"--base_dir={folder}",
            "--gin_files=configs/dqn.gin",
            "--game=Seaquest",
            "--seed=1",
            *plan,
        )
        checkpoint = size(folder, f"checkpoints/checkpoint.{iterations - 1}.npz")
        print(
            f"Replay of {iterations * steps:,} steps: {peak}; checkpoint {checkpoint / 1e6:.2f} MB",
            flush=True,
        )


def resumed_rate(run: Path, scratch: Path, seconds: float = 10) -> float:
    """Steps per second of a real run's next iteration, on a copy, read from its live status."""
    folder = RunFolder(shutil.copytree(run, scratch, ignore=shutil.ignore_patterns(".lock")))
    flags = [
        f"--base_dir={scratch}",
        f"--gin_files={folder.config}",
        *bindings("Runner.num_iterations=100000"),
    ]
    with start(["-m", "batch_rl.baselines.train", *flags]) as process:
        marks: list[tuple[float, int]] = []
        while not marks or marks[-1][0] - marks[0][0] < seconds:
            assert process.poll() is None, process.communicate()
            time.sleep(1)
            status = read_status(folder)
            if status and status.steps_in_iteration > 200:
                marks.append((status.progress_time, status.steps_in_iteration))
        process.terminate()
        process.communicate()
    shutil.rmtree(scratch)
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def speed(root: Path) -> None:
    sides = {
        name: lambda name=name: resumed_rate(root / name / "Seaquest/1", root / "scratch")
        for name in ("small", "full")
    }
    compare("Learning with a small and a full replay", "steps/s", sides, 3)


def convert(root: Path) -> None:
    run = root / "full/Seaquest/1"
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        out = Path(scratch)
        print(
            "Export, dqn_replay:",
            peak_memory("-m", "batch_rl", "export", run, out / "old", "--format=dqn_replay"),
        )
        print("Import of that:", peak_memory("-m", "batch_rl", "import", out / "old", out / "new"))
        print(
            "Export, minari:",
            peak_memory(
                "-m", "batch_rl", "export", run, out / "m-v0", "--format=minari", "--subset=shards:0"
            ),
        )
        shutil.rmtree(out / "m-v0")
        finish(start(["-m", "batch_rl", "collect", run, out / "greedy", "--steps=50000", "--epsilon=0.01"]))
        for name, source in (("random play", run), ("epsilon 0.01", out / "greedy")):
            finish(start(["-m", "batch_rl", "export", source, out / name, "--format=compact"]))
            shards, compact = size(source, "replay_logs/*"), size(out / name, "**/*")
            print(
                f"Compact export, {name}: {shards:,} bytes of shards in {compact:,}, {shards / compact:.0f}x"
            )
        print("Rebuild of 50,000 steps:", peak_memory("-m", "batch_rl", "rebuild", out / "epsilon 0.01"))


def main() -> None:
    parts = {"fill": fill, "speed": speed, "convert": convert}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a folder for the two runs, which `fill` makes")
    parser.add_argument("--parts", default=",".join(parts))
    flags = parser.parse_args()
    for name in flags.parts.split(","):
        parts[name](flags.root.absolute())


if __name__ == "__main__":
    main()
