"""Training speed on one GPU, against stock Dopamine on the same GPU. Needs the `dopamine` extra.

Each side is a config's real loop on Pong, which logs every step but does not commit. All start together. Each is then
timed in turn, while the others are suspended.
"""

import argparse
import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import EPISODE_STEPS, Peer, compare

from batch_rl.bench._trial import Setup, Timing, Trial
from batch_rl.cli import load_command
from batch_rl.console.parser import Parser
from batch_rl.jobs.resources import plan_slots
from batch_rl.system.gpus import RUNS_PER_DEVICE, find_gpus
from batch_rl.system.machine import CORES_PER_RUN, RUNS_PER_HOST
from batch_rl.system.mps import under_mps, why_no_mps

SEEDS = 5
SETTLING_SECONDS = 0.3


class Side:
    """One or more runs of a config, whose rates are added up."""

    def __init__(
        self,
        flags: Sequence[str],
        bindings: Sequence[str] = (),
        variables: Mapping[str, str] = {},
        runs: int = 1,
    ):
        load_command("bench").add_flags(parser := Parser(prog="bench"))
        self._trials = [Trial(parser.parse_args(flags), bindings, variables) for _ in range(runs)]

    def _signal(self, number: int) -> None:
        for trial in self._trials:
            trial._process.send_signal(number)

    def warm_up(self) -> None:
        for trial in self._trials:
            trial.answer(Setup)
        self._signal(signal.SIGSTOP)

    def rate(self, seconds: float) -> float:
        self._signal(signal.SIGCONT)
        time.sleep(SETTLING_SECONDS)
        for trial in self._trials:
            trial.time(seconds)
        rate = sum(trial.answer(Timing).rate for trial in self._trials)
        self._signal(signal.SIGSTOP)
        time.sleep(SETTLING_SECONDS)
        return rate

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        for trial in self._trials:
            trial.close()


def online(config: str) -> list[str]:
    length = f"--gin_bindings=Runner.max_steps_per_episode={EPISODE_STEPS}"
    return [f"--gin_files=configs/{config}.gin", "--game=Pong", length]


def alone(data: str) -> dict[str, Side]:
    fast = online("dqn_fast")
    settings = "Runner.command_buffers=True", "Runner.precision='tensorfloat32'", "Runner.deterministic=False"
    return {
        "dqn_adam.gin, Dopamine's agent": Side(online("dqn_adam")),
        "the same on the host's CPU": Side(online("dqn_adam"), variables={"JAX_PLATFORMS": "cpu"}),
        "dqn_fast.gin": Side(fast),
        **{f"  {setting}": Side(fast, [setting]) for setting in settings},
        "expert.gin": Side(online("expert")),
        "pqn.gin": Side(online("pqn")),
        "offline/cql.gin, 4 steps an update": Side(
            ["--gin_files=configs/offline/cql.gin", f"--replay_dir={data}"]
        ),
    }


def five_seeds(config: str, emulators: int, variables: Mapping[str, str] = {}) -> Side:
    cores = plan_slots(SEEDS, emulators, SEEDS, gpu=True).cores
    shares = {CORES_PER_RUN: str(cores), RUNS_PER_HOST: str(SEEDS), RUNS_PER_DEVICE: str(SEEDS)}
    return Side(online(config), variables={**shares, **variables}, runs=SEEDS)


def measure(sides: Mapping[str, Side], flags: argparse.Namespace, *, with_dopamine: bool) -> None:
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(sides) + 1) as threads:
        stack.callback(lambda: list(map(Side.close, sides.values())))
        warming = threads.map(Side.warm_up, sides.values())
        rates = {name: lambda side=side: side.rate(flags.seconds) for name, side in sides.items()}
        if with_dopamine:
            dopamine = stack.enter_context(contextlib.closing(Peer("dopamine", "Pong")))
            rates = {"Dopamine JaxDQNAgent": dopamine.rate, **rates}
        list(warming)
        compare("Training on Pong", "steps/s", rates, flags.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="what the offline agent learns from")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or Dopamine would take most of the GPU's memory.
    measure(alone(flags.data), flags, with_dopamine=True)
    gpus, configs = find_gpus(expected=True), {"dqn": 1, "dqn_fast": 16}
    sides = {f"five seeds of {name}.gin": five_seeds(name, emulators) for name, emulators in configs.items()}
    measure(sides, flags, with_dopamine=False)
    if not why_no_mps(gpus):
        with (
            tempfile.TemporaryDirectory() as logs,
            under_mps(gpus._replace(ids=gpus.ids[:1]), Path(logs)) as mps,
        ):
            variables = {"CUDA_VISIBLE_DEVICES": mps.ids[0], **mps.variables}
            sides = {
                f"five of {name}.gin under MPS": five_seeds(name, n, variables) for name, n in configs.items()
            }
            measure(sides, flags, with_dopamine=False)


if __name__ == "__main__":
    main()
