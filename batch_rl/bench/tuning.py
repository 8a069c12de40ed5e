"""`batch-rl bench --tune`: tries the settings that could make a run faster on this machine."""

import argparse
import contextlib
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from batch_rl.bench._checks import Check, check_accelerator
from batch_rl.bench._trial import Setup, Timing, Trial
from batch_rl.console.output import say
from batch_rl.console.wording import counted, format_bytes
from batch_rl.errors import UserError
from batch_rl.jobs.resources import plan_slots
from batch_rl.system.gpus import RUNS_PER_DEVICE, find_gpus
from batch_rl.system.machine import CORES_PER_RUN, RUNS_PER_HOST
from batch_rl.system.mps import under_mps, why_no_mps

_LEAST_GAIN = 1.05  # A smaller one is taken for noise.
_SEEDS = 5


class Choice(NamedTuple):
    setting: str  # Of `Runner`.
    value: object
    effect: str = ""  # How it changes a run's numbers, if it does.

    @property
    def binding(self) -> str:
        return f"Runner.{self.setting}={self.value}"


def choices(setup: Setup) -> Iterator[Choice]:
    """Yields what is worth trying, apart from what the config has already."""
    cores = setup.cores
    workers = {min(count, setup.num_envs) for count in (0, cores // 4, cores // 2, cores - 1, cores)}
    for count in sorted(workers - {setup.workers}):
        # Evaluation, which no trial times, has the same setting. Training uses at most one per emulator.
        if count >= setup.eval_workers or count == setup.num_envs:
            yield Choice("num_workers", max(count, setup.eval_workers))
    if setup.path == "sparse":
        threads = {max(1, cores // part) for part in (1, 2, 4)}
        yield from (Choice("num_threads", count) for count in sorted(threads - {setup.threads}))
    if not setup.on_gpu:
        return
    yield Choice("command_buffers", not setup.command_buffers)
    if setup.deterministic:
        yield Choice("deterministic", False, "changes the numbers from one run to the next")
    for precision in ("tensorfloat32", "bfloat16"):
        if precision != setup.precision:
            yield Choice("precision", precision, "changes the numbers, as products keep fewer bits")


def best(rates: Mapping[Choice, float], to_beat: float) -> list[Choice]:
    """Returns each setting's fastest choice, where its rate is above `to_beat`."""
    slowest_first = sorted(rates, key=rates.__getitem__)
    return list({choice.setting: choice for choice in slowest_first if rates[choice] > to_beat}.values())


class Tuning:
    """Each trial is a new process, which is timed for `seconds` once it has warmed up."""

    def __init__(self, flags: argparse.Namespace, seconds: float):
        self._flags, self._seconds = flags, seconds

    def _measure(
        self, chosen: Sequence[Choice], runs: int = 1, variables: Mapping[str, str] = {}
    ) -> list[Timing]:
        with contextlib.ExitStack() as stack:
            trials = [
                stack.enter_context(
                    contextlib.closing(Trial(self._flags, [c.binding for c in chosen], variables))
                )
                for _ in range(runs)
            ]
            self._setup, *_ = [trial.answer(Setup) for trial in trials]
            for trial in trials:
                trial.time(self._seconds)
            return [trial.answer(Timing) for trial in trials]

    def _row(self, title: str, measure: Callable[[], list[Timing]], remark: str = "") -> float:
        """Prints a trial's rate, and returns it. It is 0 if the trial failed."""
        try:
            rate = sum(timing.rate for timing in measure())
        except UserError as error:
            say(f"  {title:34} failed: {error}")
            return 0.0
        say(f"  {title:34}{rate:8,.0f} steps/s {rate / self._usual:6.2f}x  {remark}".rstrip())
        return rate

    def _try(self, title: str, chosen: Sequence[Choice], remark: str = "") -> float:
        return self._row(title, lambda: self._measure(chosen), remark)

    def run(self) -> bool:
        """Prints each trial as it ends, and then the flags to paste. Returns whether the device passed its checks."""
        (timing,), setup = self._measure([]), self._setup
        if not timing.rate:
            raise UserError(f"The run took no step in {self._seconds:.3g} s. Raise --seconds.")
        self._usual = timing.rate
        say(f"Tuning {setup.title}: {setup.device}, {counted(setup.cores, 'core')}, the {setup.path} path")
        self._row("As configured", lambda: [timing], _usage(timing))
        rates = {
            choice: self._try(choice.binding, [choice], choice.effect or "same numbers")
            for choice in choices(setup)
        }
        again = self._try("As configured, again", [], "shows the noise")
        to_beat = _LEAST_GAIN * max(timing.rate, again)
        safe, rate = self._together({c: rate for c, rate in rates.items() if not c.effect}, to_beat)
        advice = [
            f"Faster, with the same numbers: {_as_flags(safe, setup)}"
            if safe
            else "No choice that keeps the numbers is clearly faster."
        ]
        if any(choice.effect for choice in best(rates, to_beat)):
            fastest, fastest_rate = self._together(rates, to_beat)
            if fastest_rate > _LEAST_GAIN * rate and any(choice.effect for choice in fastest):
                advice.append(f"Fastest, with other numbers: {_as_flags(fastest, setup)}")
        if setup.on_gpu:
            advice += self._share_the_gpu(setup, safe)
        passed = setup.path != "accelerator" or self._check(setup, safe)
        say("\n".join(["", *advice]))
        return passed

    def _together(self, rates: Mapping[Choice, float], to_beat: float) -> tuple[list[Choice], float]:
        """Returns the best choices if they are faster together, and otherwise the one best. Also returns the rate."""
        chosen = best(rates, to_beat)
        if len(chosen) < 2:
            return chosen, rates[chosen[0]] if chosen else 0.0
        alone = max(chosen, key=rates.__getitem__)
        together = self._try(f"The best {len(chosen)} together", chosen, ", ".join(c.setting for c in chosen))
        return (chosen, together) if together > rates[alone] else ([alone], rates[alone])

    def _share_the_gpu(self, setup: Setup, safe: Sequence[Choice]) -> list[str]:
        """Times five runs on one GPU, as the launcher would start them."""
        gpus = find_gpus(expected=True)
        which = ", with one named in CUDA_VISIBLE_DEVICES" if len(gpus.ids) > 1 else ""
        gpus, chosen = gpus._replace(ids=gpus.ids[:1]), [c for c in safe if c.setting == "command_buffers"]
        cores = plan_slots(_SEEDS, max(1, setup.num_envs), _SEEDS, gpu=True).cores
        shares = {CORES_PER_RUN: str(cores), RUNS_PER_HOST: str(_SEEDS), RUNS_PER_DEVICE: str(_SEEDS)}

        def five(logs: Path | None) -> list[Timing]:
            with under_mps(gpus, logs) as shared:
                visible = {"CUDA_VISIBLE_DEVICES": shared.ids[0]} if shared.ids else {}
                return self._measure(chosen, _SEEDS, {**shares, **visible, **shared.variables})

        in_turns = self._row("Five runs, taking turns", lambda: five(None), "all together; same numbers")
        if reason := why_no_mps(gpus):
            return [f"MPS was not tried. {reason}"]
        with tempfile.TemporaryDirectory() as logs:
            at_once = self._row(
                "Five runs, under MPS", lambda: five(Path(logs)), "all together; same numbers"
            )
        if not (at_once and in_turns):
            return ["Five runs could not be timed both with and without MPS, so there is no advice on it."]
        if at_once > _LEAST_GAIN * in_turns:
            flags = f"--max_parallel={_SEEDS} --mps {_as_flags(chosen, setup)}".rstrip()
            return [f"For five seeds on one GPU{which}, give `batch-rl launch`: {flags}"]
        return ["MPS is not clearly faster for five seeds."]

    def _check(self, setup: Setup, safe: Sequence[Choice]) -> bool:
        buffers = setup.command_buffers != any(choice.setting == "command_buffers" for choice in safe)
        try:
            checks = check_accelerator(setup.precision, setup.deterministic, buffers)
        except UserError as error:
            checks = [Check("The device's checks", False, f"since they could not run. {error}")]
        say("\n".join(["", *(f"{c.title}: {'ok' if c.passed else 'FAILED'}, {c.result}" for c in checks)]))
        return all(check.passed for check in checks)


def _usage(timing: Timing) -> str:
    parts = [f"{format_bytes(timing.host_bytes)} on the host"]
    if timing.device_bytes is not None:
        parts.append(f"{format_bytes(timing.device_bytes)} on the device")
    if timing.utilisation is not None:
        parts.append(f"the GPU {timing.utilisation:.0%} busy")
    return ", ".join(parts)


def _as_flags(chosen: Sequence[Choice], setup: Setup) -> str:
    # More workers leave fewer spare cores, which would otherwise make training wait for evaluation.
    if setup.evaluates_meanwhile and any(choice.setting == "num_workers" for choice in chosen):
        chosen = [*chosen, Choice("concurrent_evaluation", True)]
    return shlex.join(f"--gin_bindings={choice.binding}" for choice in chosen)
