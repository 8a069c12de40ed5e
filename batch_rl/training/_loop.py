"""The outer loop of every run: resume, and then train, commit and evaluate each iteration."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from batch_rl.dataset.lock import RunLock
from batch_rl.dataset.manifest import differences
from batch_rl.runs.metrics import MetricsLog, Record
from batch_rl.runs.platform import describe_platform
from batch_rl.runs.saved import save_policy
from batch_rl.runs.store import Store
from batch_rl.system.program import StopFlag
from batch_rl.system.progress import ProgressBar
from batch_rl.training._evaluator import Evaluator
from batch_rl.training._meter import Meter
from batch_rl.training.stopwatch import Stopwatch
from batch_rl.training.trainer import Trainer

OnIteration = Callable[[Record], object]


class Loop:
    def __init__(
        self, trainer: Trainer, store: Store, lock: RunLock, stop: StopFlag, on_iteration: OnIteration | None
    ):
        self._trainer, self._store, self._lock, self._stop = trainer, store, lock, stop
        self._on_iteration = on_iteration
        self._runner = trainer.config.runner
        self._platform = describe_platform(trainer.policy.compute.path)

    def run(self) -> list[Record]:
        """Runs the iterations that the folder lacks. Returns the metrics of all that it then has."""
        trainer, store = self._trainer, self._store
        first = store.manifest.iterations
        saved = self._start()
        with contextlib.ExitStack() as stack:
            self._metrics = stack.enter_context(contextlib.closing(MetricsLog(store.folder, first)))
            self._meter = Meter(self._runner, stack.enter_context(ProgressBar()), self._lock, self._stop)
            self._evaluator = Evaluator(trainer, self._meter, self._stop, self._report)
            stack.callback(self._evaluator.close)
            if saved:
                self._resume(saved, first)
            for iteration in range(first, self._runner.num_iterations):
                watch = Stopwatch(trainer.parts)
                self._meter.begin(iteration)
                record = {"iteration": iteration, **trainer.train(iteration, watch, self._on_step)}
                # A checkpoint carries one unreported iteration, so the one before must be reported first.
                self._evaluator.wait()
                watch.lap("evaluating")
                self._commit(record, watch)
                self._evaluator.submit(record)
            self._evaluator.wait()
        return self._metrics.records

    def _start(self) -> dict[str, Any] | None:
        """Starts the trainer, and only then changes the folder. Returns the checkpoint's record, if any."""
        checkpoint = self._store.load_checkpoint()
        self._trainer.start(checkpoint, self._stop)
        self._store.begin(self._trainer.config.text)
        return checkpoint.saved.record if checkpoint else None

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
            self._evaluator.submit(dict(saved["metrics"]))

    def _on_step(self, steps: int, latest_return: float | None) -> None:
        self._evaluator.poll()
        self._meter.training(steps, latest_return)

    def _commit(self, record: Record, watch: Stopwatch) -> None:
        """Writes the shard, the policy, the checkpoint and the manifest. Only the last makes the others count."""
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
        if self._on_iteration:
            self._on_iteration(dict(record))
