"""Training and evaluation speed against stock Dopamine, and stable-baselines3. Needs the `dopamine` extra."""

import argparse
import contextlib
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import Peer, bindings, compare, learning_flags, start, train

from batch_rl.dataset._layout import RunFolder
from batch_rl.dataset._lock import read_status


def resumed_rate(run: Path, scratch: Path, cores: str | None, seconds: float = 10) -> float:
    """Steps per second of a real run's next iteration, on a copy, read from its live status."""
    folder = RunFolder(shutil.copytree(run, scratch, ignore=shutil.ignore_patterns(".lock")))
    flags = [
        f"--base_dir={scratch}",
        f"--gin_files={folder.config}",
        *bindings("Runner.num_iterations=100000"),
    ]
    with start(["-m", "batch_rl.baselines.train", *flags], cores=cores) as process:
        marks: list[tuple[float, int]] = []
        while not marks or marks[-1][0] - marks[0][0] < seconds:
            assert process.poll() is None, process.communicate()
            time.sleep(1)
            status = read_status(folder) or {}
            if status.get("steps_in_iteration", 0) > 200:
                marks.append((status["progress_time"], status["steps_in_iteration"]))
        process.terminate()
        process.communicate()
    shutil.rmtree(scratch)
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def measure(game: str, flags: argparse.Namespace, root: Path) -> None:
    folders = (root / f"{game}{number}" for number in itertools.count())
    with contextlib.ExitStack() as stack:
        dopamine = stack.enter_context(contextlib.closing(Peer("dopamine", game, cores=flags.cores)))
        sides: dict[str, Callable[[], float]] = {
            "Dopamine JaxDQNAgent": dopamine.rate,
            "batch_rl": lambda: train(next(folders), *learning_flags(game, 3000), cores=flags.cores)[
                "train_steps_per_second"
            ],
        }
        if flags.skilled and flags.skilled.parent.name == game:
            sides["batch_rl, resuming a trained run"] = lambda: resumed_rate(
                flags.skilled, next(folders), flags.cores
            )
        if flags.peer_python:
            peer = Peer("stable_baselines3", game, python=flags.peer_python, cores=flags.cores)
            sides["stable-baselines3 DQN (smaller network)"] = stack.enter_context(
                contextlib.closing(peer)
            ).rate
        compare(f"Training, {game}, cores: {flags.cores or 'all'}", "steps/s", sides, flags.repeats)
        if flags.evaluation:
            only = bindings("Runner.num_iterations=1", "Runner.evaluation_steps=24000")
            sides = {
                "Dopamine JaxDQNAgent": lambda: dopamine.rate("evaluate"),
                "batch_rl": lambda: train(next(folders), *learning_flags(game, 1), *only, cores=flags.cores)[
                    "eval_steps_per_second"
                ],
            }
            compare(f"Evaluation, {game}, cores: {flags.cores or 'all'}", "steps/s", sides, flags.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", default="Pong,Breakout,Riverraid")
    parser.add_argument("--cores", help="pin both sides, as taskset does: --cores=0")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--evaluation", action="store_true", help="also time evaluation")
    parser.add_argument("--skilled", type=Path, metavar="ROOT/GAME/SEED", help="also time this trained run")
    parser.add_argument(
        "--peer_python", help="a Python with stable-baselines3, ale-py, opencv, deflate and psutil"
    )
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        for game in flags.games.split(","):
            measure(game, flags, Path(root))


if __name__ == "__main__":
    main()
