"""Training and evaluation speed against stock Dopamine, and stable-baselines3. Needs the `dopamine` extra."""

import argparse
import contextlib
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

from common import Peer, bindings, compare, learning_flags, train


def skilled_rate(folder: Path, cores: str | None) -> float:
    """Breakout with a scripted player and whole games, so that the replay holds the frames of skilled play."""
    script = bindings("import skilled", "Agent.exploration=@follow_ball", "Runner.max_steps_per_episode=5000")
    metrics = train(folder, *learning_flags("Breakout", 3000), *script, cores=cores)
    size = (folder / "replay_logs/$store$_observation_ckpt.1.gz").stat().st_size / metrics["train_steps"]
    print(f"    (return {metrics['train_return']:.0f}, {size:.0f} bytes per frame)")
    return metrics["train_steps_per_second"]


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
        if game == "Breakout":
            sides["batch_rl, on skilled play"] = lambda: skilled_rate(next(folders), flags.cores)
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


def measure_pqn(game: str, flags: argparse.Namespace, root: Path) -> None:
    """PQN's second iteration has as many episodes as it has emulators, and so about eight rollouts."""
    folders = (root / f"pqn{game}{number}" for number in itertools.count())
    short = bindings("Runner.max_steps_per_episode=256", "Runner.training_steps=32768")
    pqn = [*learning_flags(game, 1, "pqn.gin"), *short, *bindings("Agent.min_replay_history=0")]
    sides = {
        name: lambda given=given: train(next(folders), *given, cores=flags.cores)["train_steps_per_second"]
        for name, given in (("dqn.gin", learning_flags(game, 3000, "dqn.gin")), ("pqn.gin", pqn))
    }
    compare(f"PQN, {game}, cores: {flags.cores or 'all'}", "steps/s", sides, flags.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", default="Pong,Breakout,Riverraid")
    parser.add_argument("--cores", help="pin both sides, as taskset does: --cores=0")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--evaluation", action="store_true", help="also time evaluation")
    parser.add_argument(
        "--pqn", action="store_true", help="time pqn.gin against dqn.gin instead; needs no extra"
    )
    parser.add_argument(
        "--peer_python", help="a Python with stable-baselines3, ale-py, opencv, deflate and psutil"
    )
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        for game in flags.games.split(","):
            (measure_pqn if flags.pqn else measure)(game, flags, Path(root))


if __name__ == "__main__":
    main()
