"""The outer loop of every run: resume, and then train, commit and evaluate each iteration."""

import contextlib
from collections.abc import Callable
from typing import cast

from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar
from batch_rl.runs.checkpoints import Checkpoint, CheckpointRecord
from batch_rl.runs.placing import check_not_a_copy
from batch_rl.runs.platform import changes, describe_platform
from batch_rl.runs.policies import save_policy
from batch_rl.runs.store import Store
from batch_rl.storage.lock import RunLock
from batch_rl.storage.metrics_file import Metrics, MetricsLog
from batch_rl.system.signals import StopFlag
from batch_rl.training._evaluator import Evaluator
from batch_rl.training._meter import Meter
from batch_rl.training.trainer import Trainer

OnIteration = Callable[[Metrics], object]


class Loop:
    def __init__(
        self, trainer: Trainer, store: Store, lock: RunLock, stop: StopFlag, on_iteration: OnIteration | None
    ):
        self._trainer, self._store, self._lock, self._stop = trainer, store, lock, stop
        self._on_iteration = on_iteration
        self._runner = trainer.config.runner
        self._platform = describe_platform(trainer.policy.compute, trainer.config.code)

    def run(self) -> list[Metrics]:
        """Trains the iterations in `store.todo`. Returns the metrics of the whole run, earlier iterations too."""
        trainer, store = self._trainer, self._store
        checkpoint = store.take_checkpoint()
        if checkpoint or store.todo:
            trainer.start(checkpoint, self._stop)  # It may still refuse, so the folder changes only after it.
        store.begin(trainer.config.text)
        # It is checked again now that the manifest is written, since jobs may have started together.
        if warning := check_not_a_copy(store.folder, trainer.config, trainer.manifest):
            say(f"Warning: {warning}", error=True)
        with contextlib.ExitStack() as stack:
            copies = checkpoint.record.earlier_metrics if checkpoint else ()
            self._metrics = MetricsLog(store.folder, store.manifest.iterations, copies)
            stack.callback(self._metrics.close)
            stack.enter_context(ProgressBar())
            self._meter = Meter(self._runner, self._lock, self._stop)
            self._evaluator = Evaluator(trainer, self._meter, self._stop, self._report)
            stack.callback(self._evaluator.close)
            if store.manifest.iterations:
                self._resume(checkpoint)
            del checkpoint  # It is a second copy of the weights.
            for iteration in store.todo:
                trainer.watch.restart()
                self._meter.begin(iteration)
                record: Metrics = {"iteration": iteration, **trainer.train(iteration, self._on_step)}
                # A resume can repeat only the last evaluation, so the previous one must end before this commit.
                self._evaluator.wait()
                trainer.watch.lap("evaluating")
                self._commit(record)
                if not self._metrics.has(iteration):  # An iteration that is played again has its line.
                    self._evaluator.submit(record)
            self._evaluator.wait()
        return self._metrics.records

    def _resume(self, checkpoint: Checkpoint | None) -> None:
        store = self._store
        if store.redo_note:
            say(f"Note: {store.redo_note}")
        if not store.todo:
            say("The run is complete. Raise Runner.num_iterations to extend it.")
        else:
            say(f"Resuming at iteration {store.todo.start} of {self._runner.num_iterations}.")
        before = checkpoint.record.platform if checkpoint else store.manifest.platform_of(0)
        if store.todo and (changed := changes(before, self._platform)):
            code = [name for name, old in before.code.items() if self._platform.code.get(name) != old]
            edited = f"The source of {', '.join(code)} has changed. " if code else ""
            say(
                f"Note: {edited}The run last ran with {'; '.join(changed)}. It continues, but its bytes may "
                "differ from an unbroken run's. The manifest records the change."
            )
        if not checkpoint:
            return
        last = checkpoint.manifest.iterations - 1
        # The run may have been shortened, or have lost the file.
        if not store.todo or self._keeps_policy(last):
            self._save_policy(last)
        if not self._metrics.has(last):
            self._evaluator.submit(checkpoint.record.metrics.copy())

    def _on_step(self, steps: int, latest_return: float | None) -> None:
        self._evaluator.poll()
        self._meter.training(steps, latest_return)

    def _commit(self, record: Metrics) -> None:
        """Writes the shard, the policy, the checkpoint, and last the manifest, which marks them as finished."""
        iteration, watch = record["iteration"], self._trainer.watch
        self._lock.check()
        self._store.check_loss(record, self._metrics.records, self._platform)
        if episodes := self._trainer.take_episodes():
            self._store.add_shard(episodes, self._platform)
        if self._keeps_policy(iteration):
            self._save_policy(iteration)
        tick, arrays = self._trainer.checkpoint()
        watch.lap("logging")
        record["seconds_by_part"] = dict(watch.seconds)
        state = CheckpointRecord(
            platform=self._platform,
            metrics=record,
            earlier_metrics=self._metrics.records,
            tick=tick,
            eval_noop_max=self._runner.eval_noop_max,
        )
        self._store.commit(state, arrays)
        watch.lap("logging")
        record["seconds_by_part"] = dict(watch.seconds)

    def _keeps_policy(self, iteration: int) -> bool:
        due = iteration % self._runner.policy_period == 0 or iteration == self._runner.num_iterations - 1
        return due or self._store.folder.policy(iteration).exists()  # A crash may have left an outdated one.

    def _save_policy(self, iteration: int) -> None:
        trainer = self._trainer
        facts = trainer.policy.spec, trainer.config
        self._store.add_policy(
            iteration, lambda folder: save_policy(folder, iteration, trainer.weights(), *facts)
        )

    def _report(self, record: Metrics, scores: Metrics) -> None:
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
            **cast(Metrics, {f"share_{part}": seconds / total for part, seconds in parts.items()}),
        }
        self._metrics.add(record)
        self._meter.finished(record)
        if self._on_iteration:
            self._on_iteration(record.copy())
