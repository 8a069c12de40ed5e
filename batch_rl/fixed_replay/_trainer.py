"""The offline loop: the online learner, fed from shards on disk."""

from collections.abc import Sequence
from typing import Any

from batch_rl.agents._compute import choose_compute
from batch_rl.agents._learner import Learner
from batch_rl.agents._policy import Policy, Weights
from batch_rl.dataset._discovery import PathLike, full_path
from batch_rl.dataset._files import Array
from batch_rl.dataset._gather import Gather
from batch_rl.dataset._layout import RunFolder
from batch_rl.dataset._manifest import Manifest
from batch_rl.envs._emulator import check_playable
from batch_rl.errors import UserError
from batch_rl.experiment._acting import Stream, random_stream
from batch_rl.experiment._environment import offline_environment
from batch_rl.experiment._loop import OnStep
from batch_rl.experiment._metrics import Record, Stopwatch
from batch_rl.experiment._prefetch import Prefetcher
from batch_rl.experiment._program import StopFlag
from batch_rl.experiment._saved import load_policy, named_arrays
from batch_rl.experiment._settings import Config
from batch_rl.experiment._store import Checkpoint, Store, existing_run
from batch_rl.experiment._wording import counted
from batch_rl.fixed_replay._source import select_data

_UPDATES_PER_ROUND = 4  # Divides the published iteration and target periods: 62,500 and 2,000 updates.


class OfflineTrainer:
    """Periods are in steps, as online: an update stands for `update_period` of them."""

    parts = ("waiting_for_data", "learning", "logging", "evaluating")

    def __init__(
        self,
        config: Config,
        replay_dirs: Sequence[PathLike],
        folder: RunFolder | None = None,
        init_checkpoint_dir: PathLike | None = None,
    ):
        self.config = config
        runner, agent = config.runner, config.agent
        self._source = select_data(config, replay_dirs, folder)
        self.data = data = self._source.data
        spec, self._notes = offline_environment(config, data.environment)
        if runner.evaluation_steps:
            check_playable(spec)
        self.policy = Policy(agent, spec, choose_compute(runner.compute_path))
        self.manifest = Manifest(
            environment=spec,
            agent=agent.name,
            seed=runner.seed,
            settings=config.bindings,
            planned_iterations=runner.num_iterations,
            source=self._source.record,
        )
        self._learner = Learner(agent, config.optimizer, self.policy, runner.seed)
        self._learner.check()
        self._initial: Weights = None
        earlier = existing_run(folder, self.manifest) if folder else None
        began_from = earlier.source.get("initial_weights") if earlier and earlier.source else None
        asked = init_checkpoint_dir and str(full_path(init_checkpoint_dir))
        if earlier and asked and asked != began_from:
            raise UserError(
                f"This run began from {began_from or 'fresh weights'}, not from {asked}. "
                "Drop --init_checkpoint_dir to resume it, or use another base_dir."
            )
        self._source.record["initial_weights"] = asked or began_from
        if asked and not earlier:
            policy = load_policy(asked)
            self._initial = policy.weights(self.policy)
            self._notes.append(f"Starting from the weights in {policy.saved.path}")
        if not runner.training_steps and not (asked or began_from):
            self._notes.append(
                "With no training steps and no --init_checkpoint_dir, the network stays untrained."
            )
        self._updates = runner.training_steps // agent.update_period  # Per iteration.
        self._prefetcher = Prefetcher(agent, self.policy.compute, busy_cores=1)

    def describe(self) -> list[str]:
        plan = f"Plan: {counted(self.config.runner.num_iterations, 'iteration')} of {self._updates:,} updates"
        return [plan, *self._source.lines, *(f"Note: {note}" for note in self._notes)]

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        if checkpoint:
            self._learner.state = checkpoint.saved.tree("learner", self._learner.state_shapes())
        else:
            self._learner.initialise(self._initial)
        if self.config.data.preload:
            self.data._preload()

    def train(self, iteration: int, watch: Stopwatch, on_step: OnStep) -> Record:
        agent, compute = self.config.agent, self.policy.compute
        period = agent.update_period
        rng = random_stream(self.config.runner.seed, Stream.SAMPLING, iteration)
        before = iteration * self._updates * period
        steps = range(before + period, before + self._updates * period + 1, period)

        def draw(first: int) -> Gather | None:
            size = len(steps[first : first + _UPDATES_PER_ROUND]) * agent.batch_size
            return self._prefetcher.gather(self.data._draw(rng, size)) if size else None

        ahead = draw(0)
        for first in range(0, len(steps), _UPDATES_PER_ROUND):
            assert ahead
            due = steps[first : first + _UPDATES_PER_ROUND]
            gather, ahead = ahead, draw(first + _UPDATES_PER_ROUND)
            batches = gather.result()
            watch.lap("waiting_for_data")
            self._learner.learn(batches, due)
            if not compute.accelerator:
                self._learner.wait()
            watch.lap("learning")
            on_step(due[-1] - before, None)
        learned = self._learner.take_metrics()
        watch.lap("learning")
        return {
            "steps": before + len(steps) * period,
            "train_steps": len(steps) * period,
            "updates": len(steps),
            **learned,
        }

    def write_data(self, store: Store, platform: dict[str, Any]) -> Manifest:
        return store.manifest

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return {}, named_arrays("learner", self._learner.state)

    def weights(self) -> Weights:
        return self._learner.snapshot()

    def close(self) -> None:
        self._prefetcher.close()
