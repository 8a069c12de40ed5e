"""Evaluates each iteration's weights: at once, or on a thread while the next iteration trains."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from batch_rl.agents.policy import Weights
from batch_rl.console.output import say
from batch_rl.envs.pool import count_workers
from batch_rl.play.evaluation import SAME_TRAJECTORY, Evaluation
from batch_rl.play.randomness import Stream, random_stream
from batch_rl.runs.metrics import Record
from batch_rl.system.machine import usable_cores
from batch_rl.system.signals import StopFlag
from batch_rl.training._meter import Meter
from batch_rl.training.trainer import Trainer


def _has_cores_to_spare(trainer: Trainer) -> bool:
    runner, policy = trainer.config.runner, trainer.policy
    busy = 2 + count_workers(runner.num_workers, policy.spec, runner.num_envs, policy.compute.accelerator)
    return policy.compute.accelerator and usable_cores() >= busy + 2  # On a CPU, updates use every core.


class _Abandoned(Exception):
    """Ends an evaluation whose run has already stopped."""


class Evaluator:
    """Calls `report` with each iteration's record and its scores, in order and on the caller's thread."""

    def __init__(
        self, trainer: Trainer, meter: Meter, stop: StopFlag, report: Callable[[Record, Record], None]
    ):
        self._trainer, self._meter, self._stop, self._report = trainer, meter, stop, report
        self._runner = runner = trainer.config.runner
        concurrent = (
            _has_cores_to_spare(trainer)
            if runner.concurrent_evaluation is None
            else runner.concurrent_evaluation
        )
        self._background = ThreadPoolExecutor(1) if concurrent else None
        self._pending: tuple[Record, Future[Record]] | None = None
        self._warned = self._closed = False

    def submit(self, record: Record) -> None:
        """Evaluates the trainer's weights as they are now."""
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

    def _play(self, iteration: int, weights: Weights, on_step: Callable[[int, int], None]) -> Record:
        runner, policy = self._runner, self._trainer.policy
        evaluation = Evaluation.of_run(self._trainer.config, policy.spec)
        began = time.perf_counter()
        scores = evaluation.play(
            policy, weights, random_stream(runner.seed, Stream.EVALUATION, iteration), on_step
        )
        seconds = time.perf_counter() - began
        if scores.all_alike and not self._warned:
            self._warned = True
            say(f"Warning: {SAME_TRAJECTORY}")
        return {
            **scores.summary(),
            "eval_seconds": seconds,
            "eval_steps_per_second": sum(scores.lengths) / seconds,
        }
