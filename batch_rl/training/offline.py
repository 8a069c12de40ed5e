"""An offline run: the agent learns from a dataset, and plays only to be evaluated.

This is `online.py` without the playing, and `loop.py` drives it in the same way. Periods are still counted in steps:
each update stands for `update_period` of them, so that one config means the same online and offline.
"""

import math
from collections.abc import Sequence

from batch_rl.agents.compute import Compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy, Weights
from batch_rl.agents.settings import Agent
from batch_rl.config.environment import offline_environment
from batch_rl.config.settings import Config
from batch_rl.config.settle import settle
from batch_rl.config.unread import check_reads
from batch_rl.console.wording import counted
from batch_rl.envs.emulator import check_playable
from batch_rl.play.randomness import Stream, random_stream
from batch_rl.replay.device import device_budget
from batch_rl.replay.fixed import FixedReplay
from batch_rl.replay.selection import select_data
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.runs.identity import finished_so_far
from batch_rl.runs.saved import named_arrays
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.metrics_file import Metrics
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag
from batch_rl.training._rounds import Rounds
from batch_rl.training.loop import OnStep, Stopwatch
from batch_rl.training.parents import Parents

_SHORT_ROUND, _LONGEST_ROUND = 4, 32  # The range of a round's size, in updates.


def _round_size(agent: Agent, updates: int, compute: Compute) -> int:
    """Chooses the size of a round, which is a group of updates whose batches are drawn together.

    On an accelerator a round is one call, so long rounds are faster. The size is the largest that divides both the
    updates per iteration and the updates between target syncs. Without such a size, and on a CPU, rounds are short.
    """
    common = math.gcd(updates, agent.target_update_period // agent.update_period)
    sizes = range(_SHORT_ROUND, _LONGEST_ROUND + 1) if compute.accelerator else ()
    return max((size for size in sizes if common % size == 0), default=_SHORT_ROUND)


class OfflineTrainer:
    parts = ("waiting_for_data", "learning", "logging", "evaluating")

    def __init__(
        self,
        config: Config,
        replay_dirs: Sequence[PathLike],
        folder: RunFolder | None = None,
        init_checkpoint_dir: PathLike | None = None,
    ):
        """Opens the data, and builds and checks the agent. Writes nothing."""
        selected = select_data(config, replay_dirs, folder)
        begun = finished_so_far(folder) if folder else None
        spec, self.notes = offline_environment(config, selected.data.environment)
        config = settle(config, spec, begun)
        runner, agent = config.runner, config.agent
        if runner.evaluation_steps:
            check_playable(spec)
        compute = runner.compute()
        self.policy = Policy(agent, spec, compute)
        self._learner = Learner(agent, config.optimizer, self.policy, runner.seed)
        self.notes += self._learner.check()
        self.config = config = check_reads(config, spec)
        self._parents = parents = Parents(config, self.policy, begun, init_checkpoint_dir)
        self.notes += parents.notes
        self.replay = FixedReplay(agent, selected.data)
        self._rounds = Rounds(self._learner, self.replay, compute, busy_cores=1)
        self._updates = runner.training_steps // agent.update_period  # Per iteration.
        self._round = _round_size(agent, self._updates, compute)
        manifest = Manifest(
            environment=spec,
            agent=agent.name,
            seed=runner.seed,
            settings=config.bindings,
            planned_iterations=runner.num_iterations,
            offline=True,
        )
        self.manifest = parents.recorded_in(manifest, selected)
        self.plan = [
            f"Plan: {counted(runner.num_iterations, 'iteration')} of {self._updates:,} updates",
            *selected.lines,
            *parents.plan,
        ]

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        """Starts afresh, or exactly where the checkpoint's iteration ended."""
        if checkpoint:
            self._learner.state = checkpoint.saved.tree("learner", self._learner.state_shapes())
        else:
            self._learner.initialise(self._parents.weights())
        on_device = self.policy.compute.accelerator and self._updates
        budget = device_budget(self.config.runner.device_replay_gb) if on_device else 0
        self.replay.load(self.config.data.preload, budget, stop)

    def train(self, iteration: int, watch: Stopwatch, on_step: OnStep) -> Metrics:
        """Makes an iteration's updates. One pass of the loop is one round, whose batches are drawn together."""
        rounds, period = self._rounds, self.config.agent.update_period
        rng = random_stream(self.config.runner.seed, Stream.SAMPLING, iteration)
        steps = self._updates * period
        before = iteration * steps
        left = range(before + period, before + steps + 1, period)  # The steps at which updates fall due.
        while left:
            due, left = left[: self._round], left[self._round :]
            draw = rounds.sample(rng, len(due), len(left[: self._round]))
            watch.lap("waiting_for_data")
            rounds.learn(draw, due)
            watch.lap("learning")
            on_step(due[-1] - before, None)
        learned = rounds.finish()
        watch.lap("learning")
        return {"steps": before + steps, "train_steps": steps, **learned}

    def take_episodes(self) -> list[EpisodeLog]:
        return []

    def checkpoint(self) -> tuple[int, dict[str, Array]]:
        return 0, named_arrays("learner", self._learner.state)

    def weights(self) -> Weights:
        return self._learner.snapshot()

    def close(self) -> None:
        self._rounds.close()
