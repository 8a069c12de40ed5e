"""An offline run: the agent learns from a dataset, and plays only to be evaluated.

This is `online.py` without the playing, and `loop.py` drives it in the same way. Periods are still counted in steps:
each update stands for `update_period` of them, so that one config means the same online and offline.
"""

import math

from batch_rl.agents.compute import Compute
from batch_rl.agents.settings import Agent
from batch_rl.config.environment import offline_environment
from batch_rl.config.settings import Config
from batch_rl.console.wording import counted
from batch_rl.envs.emulator import check_playable
from batch_rl.play.randomness import Stream, random_stream
from batch_rl.replay.fixed import FixedReplay
from batch_rl.replay.selection import select_data
from batch_rl.storage.metrics_file import Metrics
from batch_rl.training._rounds import Rounds
from batch_rl.training.trainer import OnStep, RunPaths, Trainer

_SHORT_ROUND, _LONGEST_ROUND = 4, 32  # The range of a round's size, in updates.


def _round_size(agent: Agent, updates: int, compute: Compute) -> int:
    """Chooses the size of a round, which is a group of updates whose batches are drawn together.

    On an accelerator a round is one call, so long rounds are faster. The size is the largest that divides both the
    updates per iteration and the updates between target syncs. Without such a size, and on a CPU, rounds are short.
    """
    common = math.gcd(updates, agent.target_update_period // agent.update_period)
    sizes = range(_SHORT_ROUND, _LONGEST_ROUND + 1) if compute.accelerator else ()
    return max((size for size in sizes if common % size == 0), default=_SHORT_ROUND)


class OfflineTrainer(Trainer):
    activities = ("waiting_for_data", "learning", "logging", "evaluating")

    def __init__(self, config: Config, paths: RunPaths):
        selected = select_data(config, paths.replay_dirs, paths.folder)
        spec, notes = offline_environment(config, selected.data.environment)
        if config.runner.evaluation_steps:
            check_playable(spec)
        super().__init__(config, paths, spec, selected)
        runner, agent = self.config.runner, self.config.agent
        self.source = FixedReplay(agent, selected.data, config.data.preload)
        self._rounds = Rounds(self._learner, self.source, self.policy.compute, busy_cores=1)
        self._resources.callback(self._rounds.close)
        self._updates = runner.training_steps // agent.update_period  # Per iteration.
        headline = f"Plan: {counted(runner.num_iterations, 'iteration')} of {self._updates:,} updates"
        self.header = [headline, *selected.lines, *self.header]
        self.notes = [*notes, *self.notes]

    def train(self, iteration: int, on_step: OnStep) -> Metrics:
        """Makes an iteration's updates. One pass of the loop is one round, whose batches are drawn together."""
        rounds, watch, period = self._rounds, self.watch, self.config.agent.update_period
        rng = random_stream(self.config.runner.seed, Stream.SAMPLING, iteration)
        size = _round_size(self.config.agent, self._updates, self.policy.compute)
        steps = self._updates * period
        before = iteration * steps
        left = range(before + period, before + steps + 1, period)  # The steps at which updates fall due.
        while left:
            due, left = left[:size], left[size:]
            draw = rounds.sample(rng, len(due), len(left[:size]))
            watch.lap("waiting_for_data")
            rounds.learn(draw, due)
            watch.lap("learning")
            on_step(due[-1] - before, None)
        learned = rounds.finish()
        watch.lap("learning")
        return {"steps": before + steps, "train_steps": steps, **learned}
