"""An online run: the agent plays, every step is logged, and the agent learns from its own log.

`loop.py` calls `train` for each iteration of the run. `offline.py` is this file without the playing.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from batch_rl.agents.exploration import linear_epsilon
from batch_rl.config.environment import online_environment
from batch_rl.config.protocol import describe_protocol
from batch_rl.config.settings import Config
from batch_rl.console.output import say
from batch_rl.console.wording import counted
from batch_rl.envs.emulator import can_restore
from batch_rl.envs.pool import Pool, count_workers
from batch_rl.play.driver import Driver
from batch_rl.play.network_player import NetworkPlayer
from batch_rl.play.randomness import RandomNumbers, Stream, random_numbers, random_stream, reset_seeds
from batch_rl.play.recorder import Recorder
from batch_rl.replay.mixed import MixedReplay
from batch_rl.replay.prioritized import PrioritizedReplay
from batch_rl.replay.rollouts import Rollouts
from batch_rl.replay.selection import SelectedData
from batch_rl.replay.uniform import UniformReplay
from batch_rl.replay.window import Window
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.storage.metrics_file import Metrics
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag
from batch_rl.training._rounds import Rounds
from batch_rl.training.parents import data_to_mix_in
from batch_rl.training.trainer import OnStep, RunPaths, Trainer


class PlayingTrainer(Trainer):
    """The half of an online run that plays the game and writes the data, whether or not anything learns."""

    activities = ("emulating", "acting", "sampling", "learning", "logging", "evaluating")

    def __init__(self, config: Config, paths: RunPaths, spec: EnvironmentSpec, data: SelectedData | None):
        super().__init__(config, paths, spec, data)
        runner, accelerator = self.config.runner, self.policy.compute.accelerator
        self.workers = count_workers(runner.num_workers, spec, runner.num_envs, accelerator)
        self._player, self._recorder = NetworkPlayer(self.policy), Recorder(spec)
        protocol = describe_protocol(self.config, spec, self._first is not None)
        self.manifest = dataclasses.replace(self.manifest, num_envs=runner.num_envs, protocol=protocol)
        if spec.kind == "atari":
            self.header.insert(0, f"This is {protocol}")
        length = f"{counted(runner.num_iterations, 'iteration')} of {runner.training_steps:,} steps"
        self.header.insert(0, f"Plan: {length}, on {counted(runner.num_envs, 'emulator')}")

    def _start_emulators(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        """Starts the emulators, where the checkpoint left them if there is one."""
        runner, spec = self.config.runner, self.policy.spec
        pool = Pool(spec, runner.num_envs, self.workers, logs=True, eager=self.policy.compute.accelerator)
        self._resources.enter_context(pool)
        self._driver = Driver(pool, self._player, self._recorder, self.watch.lap)
        if checkpoint:
            saved_ale = checkpoint.record.platform.versions["ale-py"]
            if can_restore(spec, saved_ale):
                self._recorder.restore(self._driver, checkpoint.saved.arrays, stop)
                return
            say(f"Note: The unfinished episodes were begun by ale-py {saved_ale}, and are dropped.")
        rng = random_stream(runner.seed, Stream.FIRST_EPISODES)
        self._driver.reset(reset_seeds(rng.random(runner.num_envs)))

    def _randomness(self, iteration: int) -> Iterator[RandomNumbers]:
        runner = self.config.runner
        rng = random_stream(runner.seed, Stream.ACTING, iteration)
        return random_numbers(self.policy.spec, runner.num_envs, rng)

    def _playing_metrics(self, steps: int) -> Metrics:
        returns = [episode.raw_return for episode in self._recorder.finished]
        return {"train_steps": steps, "train_episodes": len(returns), "train_return": float(np.mean(returns))}

    def take_episodes(self) -> list[EpisodeLog]:
        return self._recorder.take_finished()


class OnlineTrainer(PlayingTrainer):
    def __init__(self, config: Config, paths: RunPaths):
        spec = online_environment(config)
        data = data_to_mix_in(config, spec, paths.replay_dirs, paths.folder)
        super().__init__(config, paths, spec, data)
        agent, policy, num_envs = self.config.agent, self.policy, self.config.runner.num_envs
        self.header += data.lines if data else []
        greedy = agent.epsilon_schedule == "constant" and not agent.epsilon_train
        if greedy and policy.explores_plainly and not policy.is_random:
            self.notes.append("Epsilon is always 0 and the network has no noise, so nothing explores.")
        self._build_replay(data)
        has_gaps = num_envs < agent.update_period and not agent.uses_rollouts
        self._rounds = Rounds(self._learner, self.source, policy.compute, 1 + self.workers, has_gaps)
        if self._rounds.acting_threads and config.runner.num_workers is None:
            self.workers = min(self.workers, self._rounds.acting_threads)  # The other cores learn.
        self._resources.callback(self._rounds.close)
        self._player.training, self._player.threads = True, self._rounds.acting_threads
        # A memo lets the CPU kernels reuse work from the last tick. It pays only if the weights stay the same for
        # several ticks, and with many emulators it needs at least four.
        ticks = self._replay.ticks_per_round
        if not (ticks >= 4 or (ticks > 1 and num_envs < 4)):
            self._player.memo = None

    def _build_replay(self, data: SelectedData | None) -> None:
        """Builds the replay that `Agent.replay_scheme` names, and the source that mixes it with any fixed data."""
        runner, agent, spec = self.config.runner, self.config.agent, self.policy.spec
        self._replay: Window
        if agent.uses_rollouts:
            self.source = self._replay = rollouts = Rollouts(agent, spec, runner.num_envs, self._value_of)
            self._player.see_values = rollouts.see_values
            return
        scheme = PrioritizedReplay if agent.replay_scheme == "prioritized" else UniformReplay
        unfinished = runner.num_envs * (spec.max_episode_steps or 0)
        planned_steps = runner.num_iterations * runner.training_steps + unfinished
        self._replay = own = scheme(agent, runner.num_envs, planned_steps)
        self.source = MixedReplay(agent, data.data, self.config.data.preload, own) if data else own

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        self._start_emulators(checkpoint, stop)
        playing = list(self._recorder.playing.values())
        if checkpoint:
            self._replay.restore(checkpoint, playing)
        else:
            self._replay.begin(playing)
        self._replay.follow(self._driver.pool.board, self.config.environment.terminal_on_life_loss)
        super().start(checkpoint, stop)

    def train(self, iteration: int, on_step: OnStep) -> Metrics:
        """Plays and learns until enough episodes have ended to fill a shard. The others go into a later one.

        One pass of the loop is one tick, in which every emulator takes one step.
        """
        runner, agent, watch = self.config.runner, self.config.agent, self.watch
        driver, recorder, replay, rounds = self._driver, self._recorder, self._replay, self._rounds
        randomness, rng = self._randomness(iteration), random_stream(runner.seed, Stream.SAMPLING, iteration)
        # Each tick without an update gathers this many transitions, so the next batch is ready when it is due.
        share = -(-agent.batch_size * runner.num_envs // max(1, agent.update_period - runner.num_envs))
        steps_before = replay.steps
        while recorder.finished_steps < runner.training_steps:
            # Act: the network chooses an action for each emulator, and any workers begin to step them.
            self._player.weights, self._player.epsilon = self._learner.weights, self._epsilon()
            driver.act(next(randomness))

            # Learn meanwhile, if any updates fall due.
            if due := replay.updates_due():
                draw = rounds.sample(rng, len(due), replay.updates_after(due))
                watch.lap("sampling")
                rounds.learn(draw, due)
                watch.lap("learning")
            else:
                rounds.gather_ahead(share)
                watch.lap("sampling")

            # Log: the emulators finish their step. The recorder keeps the episodes, which both the replay and the
            # next shard read.
            ended = driver.receive()
            replay.end_tick([recorder.playing[emulator] for emulator in ended])
            on_step(replay.steps - steps_before, recorder.recent_return)
            watch.lap("logging")
        learned = rounds.finish()
        watch.lap("learning")
        played = self._playing_metrics(replay.steps - steps_before)
        return {"steps": replay.steps, **played, "epsilon": self._epsilon(), **learned}

    def _epsilon(self) -> float:
        agent, final = self.config.agent, self.config.agent.epsilon_train
        if agent.epsilon_schedule == "constant":
            return final
        return linear_epsilon(self._replay.steps, agent.min_replay_history, agent.epsilon_decay_period, final)

    def _value_of(self, states: Array) -> Array:
        return self.policy.preferences(self._learner.weights, states).max(axis=1)

    def checkpoint(self) -> tuple[int, dict[str, Array]]:
        _, arrays = super().checkpoint()
        return self._replay.tick, arrays | self._replay.arrays() | self._recorder.arrays()
