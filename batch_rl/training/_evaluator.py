"""Evaluates each iteration's weights: at once, or on a thread while the next iteration trains."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from batch_rl.agents.policy import Weights
from batch_rl.console.output import say
from batch_rl.play.evaluation import SAME_TRAJECTORY
from batch_rl.play.randomness import Stream, random_stream
from batch_rl.storage.metrics_file import Metrics
from batch_rl.system.signals import StopFlag
from batch_rl.training._meter import Meter
from batch_rl.training.trainer import Trainer


class _Abandoned(Exception):
    """Ends an evaluation whose run has already stopped."""


class Evaluator:
    """Calls `report` with each iteration's record and its scores, in order and on the caller's thread."""

    def __init__(
        self, trainer: Trainer, meter: Meter, stop: StopFlag, report: Callable[[Metrics, Metrics], None]
    ):
        self._trainer, self._meter, self._stop, self._report = trainer, meter, stop, report
        self._runner = trainer.config.runner
        self._background = ThreadPoolExecutor(1) if trainer.evaluates_meanwhile else None
        self._pending: tuple[Metrics, Future[Metrics]] | None = None
        self._warned = self._closed = False

    def submit(self, record: Metrics) -> None:
        """Evaluates the weights as they are now."""
        if not self._runner.evaluation_steps:
            self._report(record, {})
        elif self._background:
            arguments = (record["iteration"], self._trainer.weights(), self._check_still_wanted)
            self._pending = record, self._background.submit(self._play, *arguments)
        else:
            scores = self._play(record["iteration"], self._trainer.weights(), self._meter.evaluating)
            record["seconds_by_part"]["evaluating"] += scores["eval_seconds"]
            self._report(record, scores)

    def poll(self) -> None:
        """Reports the background evaluation if it has ended, and otherwise returns at once."""
        if self._pending and self._pending[1].done():
            self.wait()

    def wait(self) -> None:
        if self._pending:
            (record, future), self._pending = self._pending, None
            self._report(record, future.result())

    def close(self) -> None:
        self._closed = True
        if self._background:
            self._background.shutdown()

    def _check_still_wanted(self, steps: int, episodes: int) -> None:
        self._stop.check()
        if self._closed:
            raise _Abandoned

    def _play(self, iteration: int, weights: Weights, on_step: Callable[[int, int], None]) -> Metrics:
        rng = random_stream(self._runner.seed, Stream.EVALUATION, iteration)
        began = time.perf_counter()
        scores = self._trainer.evaluation.play(self._trainer.policy, weights, rng, on_step)
        seconds = time.perf_counter() - began
        if scores.all_alike and not self._warned:
            self._warned = True
            say(f"Warning: {SAME_TRAJECTORY}")
        return {
            "eval_return": float(np.mean(scores.returns)),
            "eval_return_std": float(np.std(scores.returns)),
            "eval_episodes": len(scores.returns),
            "eval_steps": sum(scores.lengths),
            "eval_seconds": seconds,
            "eval_steps_per_second": sum(scores.lengths) / seconds,
        }
