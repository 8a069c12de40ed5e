"""An online run: the agent plays, every step is logged, and the agent learns from its own log.

A run is a series of iterations. `loop.py` calls `start` once. For each iteration it then calls `train`, saves what
`take_episodes` and `checkpoint` give it, and evaluates `weights`. `offline.py` is this file without the playing.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from batch_rl.agents.exploration import linear_epsilon
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy, Weights
from batch_rl.config.environment import online_environment
from batch_rl.config.protocol import describe_protocol
from batch_rl.config.settings import Config
from batch_rl.config.settle import settle
from batch_rl.config.unread import check_reads
from batch_rl.console.output import say
from batch_rl.console.wording import counted
from batch_rl.envs.pool import Pool, count_workers
from batch_rl.play.driver import Driver
from batch_rl.play.network_player import NetworkPlayer
from batch_rl.play.randomness import RandomNumbers, Stream, random_numbers, random_stream, reset_seeds
from batch_rl.play.recorder import Recorder, can_restore
from batch_rl.replay.online import online_replay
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
from batch_rl.training._overlap import can_overlap
from batch_rl.training._rounds import Rounds
from batch_rl.training.loop import OnStep, Stopwatch
from batch_rl.training.parents import Parents


class PlayingTrainer:
    """The half of an online run that plays the game and writes the data, whether or not anything learns."""

    parts = ("emulating", "acting", "sampling", "learning", "logging", "evaluating")

    def __init__(self, config: Config, policy: Policy, inherits_weights: bool = False):
        self.config, self.policy = config, policy
        runner, spec = config.runner, policy.spec
        self._workers = count_workers(runner.num_workers, spec, runner.num_envs, policy.compute.accelerator)
        self._player, self._recorder = NetworkPlayer(policy), Recorder(spec)
        self._pool: Pool | None = None
        self.manifest = Manifest(
            environment=policy.spec,
            agent=config.agent.name,
            seed=runner.seed,
            num_envs=runner.num_envs,
            protocol=describe_protocol(config, spec, inherits_weights),
            settings=config.bindings,
            planned_iterations=runner.num_iterations,
        )
        self.plan = [
            f"Plan: {counted(runner.num_iterations, 'iteration')} of {runner.training_steps:,} steps, "
            f"on {counted(runner.num_envs, 'emulator')}"
        ]
        if spec.kind == "atari":
            self.plan.append(f"This is {self.manifest.protocol}")

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        """Starts the emulators, where the checkpoint left them if there is one."""
        runner, spec = self.config.runner, self.policy.spec
        self._pool = Pool(spec, runner.num_envs, self._workers)
        self._driver = Driver(self._pool, self._player, self._recorder)
        if checkpoint:
            saved_ale = checkpoint.record.platform.versions["ale-py"]
            if can_restore(spec, saved_ale):
                self._recorder.restore(self._driver, checkpoint.saved.arrays, stop)
                return
            say(f"Note: The unfinished episodes were begun by ale-py {saved_ale}, and are dropped.")
        self._driver.reset(
            reset_seeds(random_stream(runner.seed, Stream.FIRST_EPISODES).random(runner.num_envs))
        )

    def _randomness(self, iteration: int) -> Iterator[RandomNumbers]:
        runner = self.config.runner
        rng = random_stream(runner.seed, Stream.ACTING, iteration)
        return random_numbers(self.policy.spec, runner.num_envs, rng)

    def _playing_metrics(self, steps: int) -> Metrics:
        returns = [episode.raw_return for episode in self._recorder.finished]
        return {"train_steps": steps, "train_episodes": len(returns), "train_return": float(np.mean(returns))}

    def take_episodes(self) -> list[EpisodeLog]:
        return self._recorder.take_finished()

    def close(self) -> None:
        if self._pool:
            self._pool.close()


class OnlineTrainer(PlayingTrainer):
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
        config = check_reads(config, spec)
        self._parents = parents = Parents(config, self.policy, begun, init_checkpoint_dir)
        selected = parents.take_data(replay_dirs, folder)
        data = selected.data if selected else None
        self.notes = [*notes, *parents.notes]
        greedy = (
            agent.epsilon_schedule == "constant" and not agent.epsilon_train and self.policy.explores_plainly
        )
        if greedy and not self.policy.is_random:
            self.notes.append(
                "Epsilon is 0 from the first step and the network has no noise, so nothing explores."
            )
        super().__init__(config, self.policy, parents.first_weights is not None)
        self.manifest = parents.recorded_in(self.manifest, selected)
        self.plan += parents.plan
        self._replay = replay = online_replay(agent, runner.num_envs, spec, data, self._value_of)
        overlap = can_overlap(agent, runner.num_envs, compute)
        self._rounds = Rounds(self._learner, replay.source, compute, 1 + self._workers, overlap)
        self._player.threads, self._player.see_values = self._rounds.acting_threads, replay.see_values
        self._player.training = True
        # A memo lets the CPU kernels reuse work from the last tick. It pays only if the weights stay the same for
        # several ticks, and with many emulators it needs at least four.
        if not (replay.ticks_per_round >= 4 or (replay.ticks_per_round > 1 and runner.num_envs < 4)):
            self._player.memo = None

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        """Starts afresh, or exactly where the checkpoint's iteration ended."""
        super().start(checkpoint, stop)
        if checkpoint:
            self._learner.state = checkpoint.saved.tree("learner", self._learner.state_shapes())
        else:
            self._learner.initialise(self._parents.weights())
        self._replay.start(checkpoint, list(self._recorder.playing.values()))
        self._replay.load(self.config, self.policy, stop)

    def train(self, iteration: int, watch: Stopwatch, on_step: OnStep) -> Metrics:
        """Plays and learns until enough episodes have ended to fill a shard. The others go into a later one.

        One pass of the loop is one tick, in which every emulator takes one step.
        """
        runner, agent = self.config.runner, self.config.agent
        driver, recorder, replay, rounds = self._driver, self._recorder, self._replay, self._rounds
        randomness, rng = self._randomness(iteration), random_stream(runner.seed, Stream.SAMPLING, iteration)
        # Each tick without an update gathers this many transitions, so the next batch is ready when it is due.
        share = -(-agent.batch_size * runner.num_envs // max(1, agent.update_period - runner.num_envs))
        steps_before = replay.steps
        while recorder.finished_steps < runner.training_steps:
            # Act: the network chooses an action for each emulator, and the emulators begin their step.
            self._player.weights, self._player.epsilon = self._learner.weights, self._epsilon()
            driver.act(next(randomness), watch.lap)

            # Learn meanwhile, if any updates fall due.
            if due := replay.updates_due():
                draw = rounds.sample(rng, len(due), replay.updates_after(due))
                watch.lap("sampling")
                rounds.learn(draw, due)
                watch.lap("learning")
            else:
                rounds.gather_ahead(share)
                watch.lap("sampling")

            # Log: the recorder adds the step to its episode, which both the replay and the next shard read.
            ended = driver.receive(watch.lap)
            replay.end_tick(self._lost_lives(), [recorder.playing[emulator] for emulator in ended])
            on_step(replay.steps - steps_before, recorder.recent_return)
            watch.lap("logging")
        learned = rounds.finish()
        watch.lap("learning")
        played = self._playing_metrics(replay.steps - steps_before)
        return {"steps": replay.steps, **played, "epsilon": self._epsilon(), **learned}

    def _epsilon(self) -> float:
        agent, steps = self.config.agent, self._replay.steps
        if agent.epsilon_schedule == "constant":
            return agent.epsilon_train
        return linear_epsilon(
            steps, agent.min_replay_history, agent.epsilon_decay_period, agent.epsilon_train
        )

    def _lost_lives(self) -> list[int]:
        """Returns the emulators that lost a life in the last tick, or none unless `terminal_on_life_loss` is set."""
        ends_returns = self.config.environment.terminal_on_life_loss
        return np.flatnonzero(self._driver.observation.lost_life).tolist() if ends_returns else []

    def _value_of(self, states: Array) -> Array:
        return self.policy.preferences(self._learner.weights, states).max(axis=1)

    def checkpoint(self) -> tuple[int, dict[str, Array]]:
        arrays = {
            **named_arrays("learner", self._learner.state),
            **self._replay.window.arrays(),
            **self._recorder.arrays(),
        }
        return self._replay.tick, arrays

    def weights(self) -> Weights:
        return self._learner.snapshot()

    def close(self) -> None:
        self._rounds.close()
        super().close()
