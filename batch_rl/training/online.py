"""An online run: the agent plays, every step is logged, and the agent learns from its own log.

A run is a series of iterations. `_loop.py` calls `start` once. For each iteration it then calls `train`, saves what
`write_data` and `checkpoint` give it, and evaluates `weights`. `offline.py` is this file without the playing.
"""

import dataclasses
from collections.abc import Sequence

from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy, Weights
from batch_rl.config.environment import online_environment
from batch_rl.config.settings import Config
from batch_rl.config.settle import settle
from batch_rl.config.unread import check_reads
from batch_rl.play.stopwatch import Stopwatch
from batch_rl.play.streams import Stream, random_stream
from batch_rl.replay.device import device_budget
from batch_rl.replay.fixed import FixedReplay
from batch_rl.replay.mixed import MixedReplay
from batch_rl.replay.prioritized import PrioritizedReplay
from batch_rl.replay.rollouts import Rollouts
from batch_rl.replay.source import BatchSource
from batch_rl.replay.uniform import UniformReplay
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.runs.identity import finished_so_far
from batch_rl.runs.metrics import Record
from batch_rl.runs.saved import named_arrays
from batch_rl.runs.store import Store
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.provenance import Platform
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag
from batch_rl.training._actor import Actor
from batch_rl.training._clock import Clock, RolloutClock
from batch_rl.training._overlap import can_overlap
from batch_rl.training._rounds import Rounds
from batch_rl.training.parents import Parents
from batch_rl.training.trainer import OnStep

_REPLAYS = {"uniform": UniformReplay, "prioritized": PrioritizedReplay}


class OnlineTrainer:
    parts = ("emulating", "acting", "sampling", "learning", "logging", "evaluating")

    def __init__(
        self,
        config: Config,
        replay_dirs: Sequence[PathLike] | None = None,
        folder: RunFolder | None = None,
        init_checkpoint_dir: PathLike | None = None,
    ):
        """Builds and checks the agent. Starts no emulator and writes nothing."""
        spec, begun = online_environment(config), finished_so_far(folder) if folder else None
        config = settle(config, spec, begun, inherits=bool(init_checkpoint_dir))
        runner, agent = config.runner, config.agent
        compute = runner.compute()
        self.policy = Policy(agent, spec, compute)
        self._learner = Learner(agent, config.optimizer, self.policy, runner.seed)
        notes = self._learner.check()
        self.config = config = check_reads(config, spec)
        self._parents = parents = Parents(config, self.policy, begun, init_checkpoint_dir)
        data = parents.take_data(replay_dirs, folder)
        self.notes = [*notes, *parents.notes]
        greedy = (
            agent.epsilon_schedule == "constant" and not agent.epsilon_train and self.policy.explores_plainly
        )
        if greedy and not self.policy.is_random:
            self.notes.append(
                "Epsilon is 0 from the first step and the network has no noise, so nothing explores."
            )
        self._actor = Actor(config, self.policy, parents.first_weights is not None)
        self._replay: UniformReplay | Rollouts
        if agent.uses_rollouts:
            self._clock: Clock = RolloutClock(agent, runner.num_envs)
            self._replay = Rollouts(agent, self.policy.spec, runner.num_envs, self._value_of)
        else:
            self._clock = Clock(agent, runner.num_envs)
            own_share = dataclasses.replace(agent, batch_size=agent.batch_size - agent.offline_rows)
            self._replay = _REPLAYS[agent.replay_scheme](own_share, runner.num_envs)
        source: BatchSource = self._replay
        self._fixed: FixedReplay | None = None
        if data is not None and isinstance(self._replay, UniformReplay):
            self._fixed = FixedReplay(dataclasses.replace(agent, batch_size=agent.offline_rows), data.data)
            source = MixedReplay(agent, self._fixed, self._replay)
        overlap = can_overlap(agent, runner.num_envs, compute)
        self._rounds = Rounds(
            self._learner, source, compute, busy_cores=1 + self._actor.workers, overlap=overlap
        )
        self.manifest = parents.recorded_in(self._actor.manifest, data)
        self.plan = [*self._actor.plan, *parents.plan]

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        """Starts afresh, or exactly where the checkpoint's iteration ended."""
        playing = self._actor.start(checkpoint, stop)
        if checkpoint:
            self._learner.state = checkpoint.saved.tree("learner", self._learner.state_shapes())
            self._clock.tick = checkpoint.record.tick
            self._replay.restore(checkpoint, playing, self._clock.tick)
        else:
            self._learner.initialise(self._parents.weights())
            for episode in playing:
                self._replay.add(episode.emulator, episode, 0)
        runner = self.config.runner
        on_device = self.policy.compute.accelerator
        if self._fixed:  # Mixed batches are put together on the host.
            self._fixed.load(self.config.data.preload, 0, stop)
        elif (
            on_device
            and isinstance(self._replay, UniformReplay)
            and (budget := device_budget(runner.device_replay_gb))
        ):
            spec = self.policy.spec
            unfinished = runner.num_envs * (spec.max_episode_steps or 0)
            self._replay.keep_on_device(
                spec, runner.num_iterations * runner.training_steps + unfinished, budget
            )

    def train(self, iteration: int, watch: Stopwatch, on_step: OnStep) -> Record:
        """Plays and learns until enough episodes have ended to fill a shard.

        One pass of the loop is one tick, in which every emulator takes one step.
        """
        runner, agent = self.config.runner, self.config.agent
        actor, clock, replay, rounds = self._actor, self._clock, self._replay, self._rounds
        rng = random_stream(runner.seed, Stream.SAMPLING, iteration)
        # Each tick without an update gathers this many transitions, so the next batch is ready when it is due.
        share = -(-agent.batch_size * runner.num_envs // max(1, agent.update_period - runner.num_envs))
        actor.begin(iteration)
        while not actor.shard_is_full:
            # Act: the network chooses an action for each emulator, and the emulators begin their step.
            move = actor.act(self._learner.weights, clock.epsilon, watch, rounds.acting_threads)
            if isinstance(replay, Rollouts):
                replay.see_values(clock.tick, actor.values)

            # Learn meanwhile: after the warm-up, updates fall due every `update_period` steps, or after a rollout.
            if (due := clock.updates_due(clock.tick)) and replay.span:
                draw = rounds.sample(rng, len(due), len(clock.updates_after(due)))
                watch.lap("sampling")
                rounds.learn(draw, due)
                watch.lap("learning")
            else:
                rounds.gather_ahead(share)
                watch.lap("sampling")

            # Log: the step joins its episode, which both the replay buffer and the next shard read.
            begun = actor.log(move, watch)
            for emulator in actor.lost_lives():
                replay.lose_life(emulator, clock.tick)
            clock.tick += 1
            for episode in begun:
                replay.add(episode.emulator, episode, clock.tick)
            on_step(actor.steps, actor.recent_return)
            watch.lap("logging")
        learned = rounds.finish()
        watch.lap("learning")
        return {"steps": clock.steps, **actor.metrics(), "epsilon": clock.epsilon, **learned}

    def _value_of(self, states: Array) -> Array:
        return self.policy.preferences(self._learner.weights, states).max(axis=1)

    def write_data(self, store: Store, platform: Platform) -> None:
        store.add_shard(self._actor.take_finished(), platform)

    def checkpoint(self) -> tuple[int, dict[str, Array]]:
        arrays = {
            **named_arrays("learner", self._learner.state),
            **self._replay.arrays(),
            **self._actor.arrays(),
        }
        return self._clock.tick, arrays

    def weights(self) -> Weights:
        return self._learner.snapshot()

    def close(self) -> None:
        self._rounds.close()
        self._actor.close()
