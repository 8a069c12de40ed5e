"""Measures a run's speed, return and time left, for the progress bar and for `batch-rl status`."""

import collections
import time

from batch_rl.config.settings import Runner
from batch_rl.console.output import say
from batch_rl.console.progress import progress
from batch_rl.console.wording import format_duration
from batch_rl.storage.lock import RunLock
from batch_rl.storage.metrics_file import Metrics
from batch_rl.system.signals import StopFlag

_REFRESH_SECONDS = 0.5
_WINDOW = 40  # The speed is averaged over this many refreshes.


class Meter:
    """Shows a run's progress. It is called at every step, so it also checks whether the run has been told to stop."""

    def __init__(self, runner: Runner, lock: RunLock, stop: StopFlag):
        self._runner, self._lock, self._stop = runner, lock, stop
        self._marks: collections.deque[tuple[float, int]] = collections.deque(maxlen=_WINDOW)
        self._due = 0.0
        self._iteration = 0
        self._rate: float | None = None
        self._return: float | None = None
        self._evaluation_seconds = 0.0  # What the last iteration's evaluation took.

    def begin(self, iteration: int) -> None:
        self._iteration = iteration
        self._marks.clear()
        self._marks.append((time.monotonic(), 0))

    def training(self, steps: int, latest_return: float | None) -> None:
        if not self._refresh_due():
            return
        now = time.monotonic()
        self._marks.append((now, steps))
        then, earlier_steps = self._marks[0]
        if now - then >= _REFRESH_SECONDS / 2 and steps > earlier_steps:
            self._rate = (steps - earlier_steps) / (now - then)
        self._return = self._return if latest_return is None else latest_return
        self._lock.report(steps_in_iteration=steps)
        share = min(1.0, steps / self._runner.training_steps)
        self._show("training", share, f"{self._rate or 0:,.0f} steps/s")

    def evaluating(self, steps: int, episodes: int) -> None:
        if self._refresh_due():
            self._show("evaluating", 1.0, f"evaluating: {steps:,} steps")

    def _refresh_due(self) -> bool:
        self._stop.check()
        now = time.monotonic()
        if now < self._due:
            return False
        self._due = now + _REFRESH_SECONDS
        return True

    def _show(self, phase: str, share_of_iteration: float, activity: str) -> None:
        runner = self._runner
        done = self._iteration + share_of_iteration
        left = None
        if self._rate:
            left = (runner.num_iterations - done) * runner.training_steps / self._rate
            left += (runner.num_iterations - self._iteration) * self._evaluation_seconds
        score = "" if self._return is None else f"return {self._return:,.1f}  "
        text = f"iteration {self._iteration}  {activity}  {score}{format_duration(left)} left"
        progress(done / runner.num_iterations, text)
        self._lock.report(
            phase=phase,
            iteration=self._iteration,
            steps_per_second=self._rate,
            latest_return=self._return,
            seconds_left=left,
            progress_time=time.time(),
        )

    def finished(self, record: Metrics) -> None:
        self._evaluation_seconds = record["seconds"] * record["share_evaluating"]
        online = "train_return" in record
        if not online and record["eval_return"] is not None:
            self._return = record["eval_return"]
        figures = {
            "train return {:,.1f}": record.get("train_return"),
            "eval return {:,.1f}": record["eval_return"],
            "loss {:.3g}": record.get("loss"),
            "{:,.0f} steps/s": record["train_steps_per_second"] if online else None,
            "{:,.1f} updates/s": None if online else record["updates_per_second"],
        }
        text = ", ".join(form.format(value) for form, value in figures.items() if value is not None)
        say(f"Iteration {record['iteration']}: {record['steps']:,} steps, {text}")
