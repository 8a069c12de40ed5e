"""The outer loop of every run: resume, then train, commit and evaluate each iteration."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from batch_rl.agents._policy import Policy, Weights
from batch_rl.dataset._files import Array
from batch_rl.dataset._lock import RunLock
from batch_rl.dataset._manifest import Manifest, differences
from batch_rl.experiment._acting import Stream, count_workers, random_stream
from batch_rl.experiment._evaluation import SAME_TRAJECTORY, Evaluation
from batch_rl.experiment._machine import describe_platform, usable_cores
from batch_rl.experiment._meter import Meter
from batch_rl.experiment._metrics import MetricsLog, Record, Stopwatch
from batch_rl.experiment._program import StopFlag
from batch_rl.experiment._progress import ProgressBar
from batch_rl.experiment._saved import save_policy
from batch_rl.experiment._settings import Config
from batch_rl.experiment._store import Checkpoint, Store

# Told the steps done in this iteration, and the latest return if there is one.
OnStep = Callable[[int, float | None], None]


class Trainer(Protocol):
    """What differs between online and offline training."""

    config: Config
    policy: Policy  # Its `spec` is where evaluation plays.
    manifest: Manifest  # Of a run that has finished nothing.

    @property
    def parts(self) -> Sequence[str]:
        """Of an iteration's time. Includes "logging" and "evaluating"."""

    def describe(self) -> list[str]:
        """Lines to print first."""

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None: ...

    def train(self, iteration: int, watch: Stopwatch, on_step: OnStep) -> Record:
        """Trains one iteration. Returns its metrics, with `steps` in all and its own `train_steps`."""

    def write_data(self, store: Store, platform: dict[str, Any]) -> Manifest:
        """Writes what the iteration logged. Returns the manifest that would count the iteration."""

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Array]]: ...

    def weights(self) -> Weights:
        """The acting weights, safe from later updates."""

    def close(self) -> None: ...


class Loop:
    def __init__(
        self, trainer: Trainer, store: Store, lock: RunLock, stop: StopFlag, stack: contextlib.ExitStack
    ):
        self._trainer, self._store, self._lock, self._stop = trainer, store, lock, stop
        self._runner = runner = trainer.config.runner
        self._platform = describe_platform(trainer.policy.compute.path)
        self._warned = False
        self._checkpoint = store.load_checkpoint()
        trainer.start(self._checkpoint, stop)
        store.begin(trainer.config.text)
        self._metrics = stack.enter_context(
            contextlib.closing(MetricsLog(store.folder, store.manifest.iterations))
        )
        self._meter = Meter(runner, stack.enter_context(ProgressBar()), lock, stop)
        self._background = stack.enter_context(ThreadPoolExecutor(1)) if self._concurrent() else None
        self._abandoned = StopFlag()
        stack.callback(setattr, self._abandoned, "signal_number", signal.SIGTERM)
        self._evaluating: tuple[Record, Future[Record]] | None = None

    def _concurrent(self) -> bool:
        runner, policy = self._runner, self._trainer.policy
        if runner.concurrent_evaluation is not None:
            return runner.concurrent_evaluation
        # On a CPU, updates use every core.
        busy = 2 + count_workers(runner.num_workers, policy.spec, runner.num_envs, policy.compute)
        return policy.compute.accelerator and usable_cores() >= busy + 2

    def run(self) -> None:
        first = self._store.manifest.iterations
        if self._checkpoint:
            self._resume(self._checkpoint.saved.record, first)
            self._checkpoint = None
        for iteration in range(first, self._runner.num_iterations):
            watch = Stopwatch(self._trainer.parts)
            self._meter.begin(iteration)
            record = {"iteration": iteration, **self._trainer.train(iteration, watch, self._on_step)}
            # A checkpoint carries one unreported iteration, so the one before must be reported first.
            self._await_evaluation()
            watch.lap("evaluating")
            self._commit(record, watch)
            self._evaluate(record)
        self._await_evaluation()

    def _resume(self, saved: dict[str, Any], first: int) -> None:
        if first < self._runner.num_iterations:
            print(f"Resuming at iteration {first} of {self._runner.num_iterations}.", flush=True)
            if changed := differences(saved["platform"], self._platform):
                print(
                    f"Note: The run last ran with {'; '.join(changed)}. It continues, but its bytes may "
                    "differ from an unbroken run's.",
                    flush=True,
                )
        else:
            print("The run is complete. Raise Runner.num_iterations to extend it.", flush=True)
            if not self._store.folder.policy(first - 1).exists():  # num_iterations was lowered to end here.
                self._save_policy(first - 1)
        if not self._metrics.records or self._metrics.records[-1]["iteration"] != first - 1:
            self._evaluate(dict(saved["metrics"]))

    def _on_step(self, steps: int, latest_return: float | None) -> None:
        if self._evaluating and self._evaluating[1].done():
            self._await_evaluation()
        self._meter.training(steps, latest_return)

    def _commit(self, record: Record, watch: Stopwatch) -> None:
        """Shard, sidecar, policy, checkpoint, manifest. Until the last, none of them counts."""
        iteration = record["iteration"]
        self._lock.check()
        manifest = self._trainer.write_data(self._store, self._platform)
        if iteration % self._runner.policy_period == 0 or iteration == self._runner.num_iterations - 1:
            self._save_policy(iteration)
        state, arrays = self._trainer.checkpoint()
        watch.lap("logging")
        record["seconds_by_part"] = dict(watch.seconds)
        state = {**state, "platform": self._platform, "metrics": list(record.items())}
        self._store.commit(dataclasses.replace(manifest, iterations=iteration + 1), state, arrays)
        watch.lap("logging")
        record["seconds_by_part"] = dict(watch.seconds)

    def _save_policy(self, iteration: int) -> None:
        trainer = self._trainer
        offline = trainer.manifest.source is not None
        save_policy(
            self._store.folder,
            iteration,
            trainer.weights(),
            trainer.policy.spec,
            trainer.config.text,
            offline,
        )

    def _evaluate(self, record: Record) -> None:
        """Evaluates the weights as they are now, and then reports the iteration."""
        if not self._runner.evaluation_steps:
            self._report(record, {})
        elif self._background:
            arguments = (record["iteration"], self._trainer.weights(), self._check_background)
            self._evaluating = record, self._background.submit(self._play, *arguments)
        else:
            scores = self._play(record["iteration"], self._trainer.weights(), self._meter.evaluating)
            record["seconds_by_part"]["evaluating"] += scores["eval_seconds"]
            self._report(record, scores)

    def _check_background(self, steps: int, episodes: int) -> None:
        self._stop.check()
        self._abandoned.check()

    def _await_evaluation(self) -> None:
        if self._evaluating:
            (record, future), self._evaluating = self._evaluating, None
            self._report(record, future.result())

    def _play(self, iteration: int, weights: Weights, on_step: Callable[[int, int], None]) -> Record:
        runner, policy = self._runner, self._trainer.policy
        evaluation = Evaluation(
            spec=policy.spec,
            epsilon=self._trainer.config.agent.epsilon_eval,
            num_envs=runner.num_eval_envs,
            steps=runner.evaluation_steps,
            noop_max=runner.eval_noop_max,
            num_workers=runner.num_workers,
        )
        began = time.perf_counter()
        scores = evaluation.play(
            policy, weights, random_stream(runner.seed, Stream.EVALUATION, iteration), on_step
        )
        seconds = time.perf_counter() - began
        if scores.all_alike and not self._warned:
            self._warned = True
            print(f"Warning: {SAME_TRAJECTORY}", flush=True)
        return {
            **scores.summary(),
            "eval_seconds": seconds,
            "eval_steps_per_second": sum(scores.lengths) / seconds,
        }

    def _report(self, record: Record, scores: Record) -> None:
        parts = record.pop("seconds_by_part")
        total = sum(parts.values())
        training = total - parts["evaluating"]
        record = {
            **record,
            "eval_return": None,
            **scores,
            "train_steps_per_second": record["train_steps"] / training,
            "updates_per_second": record["updates"] / training,
            "seconds": total,
            **{f"share_{part}": seconds / total for part, seconds in parts.items()},
        }
        self._metrics.append(record)
        self._meter.finished(record)
