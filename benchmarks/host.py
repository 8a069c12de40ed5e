"""The host ceiling: the accelerator path's real loop with a near-free network. It bounds any GPU's speed."""

import argparse
import contextlib
import itertools
import tempfile
from pathlib import Path

from common import NEAR_FREE, Peer, bare_emulation, bindings, compare, learning_flags, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--data", type=Path, help="a run folder; also measures the offline ceiling on it")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        folders = (Path(root, str(number)) for number in itertools.count())
        on_one_core, on_all_cores = stack.enter_context(bare_emulation(flags.game))

        def online(config: str, steps: int) -> float:
            return train(next(folders), *learning_flags(flags.game, steps, config), *NEAR_FREE)[
                "train_steps_per_second"
            ]

        sides = {"bare emulation, one core": on_one_core, "the loop": lambda: online("dqn.gin", 5_000)}
        compare(f"Host ceiling, {flags.game}, one emulator", "steps/s", sides, flags.repeats)
        sides = {
            "bare emulation, all cores": on_all_cores,
            "the loop": lambda: online("dqn_fast.gin", 12_000),
        }
        compare(f"Host ceiling, {flags.game}, 16 emulators", "steps/s", sides, flags.repeats)
        if flags.data:
            buffers = stack.enter_context(contextlib.closing(Peer("dopamine_buffers", flags.data)))
            plan = bindings(
                "Runner.num_iterations=2", "Runner.training_steps=12000", "Runner.evaluation_steps=0"
            )
            offline = ["--gin_files=configs/offline/dqn.gin", f"--replay_dir={flags.data}", *plan, *NEAR_FREE]
            sides = {
                "Dopamine's classic buffer, sampling alone": lambda: buffers.rate("classic"),
                "Dopamine's JAX buffer, sampling alone": lambda: buffers.rate("jax"),
                "the loop": lambda: train(next(folders), *offline, offline=True)["updates_per_second"],
            }
            compare("Host ceiling, offline", "batches/s", sides, flags.repeats)


if __name__ == "__main__":
    main()
