"""The half of an online run that plays the game and writes the data, whether or not anything learns."""

import numpy as np

from batch_rl.agents.policy import Memo, Policy, Weights
from batch_rl.config.protocol import describe_protocol
from batch_rl.config.settings import Config
from batch_rl.console.output import say
from batch_rl.console.wording import counted
from batch_rl.envs.pool import Pool
from batch_rl.play.driver import Chance, Move, count_workers, reset_seeds
from batch_rl.play.recorder import Recorder
from batch_rl.play.stopwatch import Stopwatch
from batch_rl.play.streams import Stream, random_stream
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.runs.metrics import Record
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.manifest import Manifest
from batch_rl.system.arrays import Array
from batch_rl.system.machine import library_versions
from batch_rl.system.signals import StopFlag

_RECENT_EPISODES = 20  # The progress bar shows the mean return of this many.


class Actor:
    """Plays and logs the game. Each step is a call of `act` and then of `log`.

    The caller may do other work between the two, while the emulators run.
    """

    def __init__(self, config: Config, policy: Policy, inherits_weights: bool = False):
        self._runner = runner = config.runner
        self._policy = policy
        self.workers = count_workers(
            runner.num_workers, policy.spec, runner.num_envs, policy.compute.accelerator
        )
        self.manifest = Manifest(
            environment=policy.spec,
            agent=config.agent.name,
            seed=runner.seed,
            num_envs=runner.num_envs,
            protocol=describe_protocol(config, policy.spec, inherits_weights),
            settings=config.bindings,
            planned_iterations=runner.num_iterations,
        )
        self.plan = [
            f"Plan: {counted(runner.num_iterations, 'iteration')} of {runner.training_steps:,} steps, "
            f"on {counted(runner.num_envs, 'emulator')}",
            *[f"This is {self.manifest.protocol}"] * (policy.spec.kind == "atari"),
        ]
        self._pool: Pool | None = None
        self._learns = not runner.behaviour_policy
        self._keeps_values = config.agent.uses_rollouts and self._learns
        self.values: Array  # With rollouts: the largest Q-value of each state that was last acted in.
        self._reports_lives = config.environment.terminal_on_life_loss
        # A memo lets the CPU kernels reuse work from the last step. It pays only if the weights stay the same for
        # several ticks (a tick is one step of every emulator), and with many emulators it needs at least four.
        ticks = config.agent.update_period / runner.num_envs
        weights_last = (
            ticks >= 4 or (ticks > 1 and runner.num_envs < 4) or runner.behaviour_policy or self._keeps_values
        )
        self._memo = Memo() if weights_last else None

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> list[EpisodeLog]:
        """Starts the emulators, where the checkpoint left them if there is one. Returns each one's episode."""
        runner, spec = self._runner, self._policy.spec
        self._pool = Pool(spec, runner.num_envs, self.workers)
        self._recorder = Recorder(self._pool)
        # Saved emulator states are tied to the version of ale-py, which would accept a foreign one silently.
        saved_ale = checkpoint and checkpoint.record.platform.versions["ale-py"]
        if checkpoint and (saved_ale == library_versions()["ale-py"] or spec.kind != "atari"):
            self._recorder.restore(checkpoint.saved.arrays, stop)
        else:
            if checkpoint:
                say(f"Note: The unfinished episodes were begun by ale-py {saved_ale}, and are dropped.")
            self._recorder.begin(
                reset_seeds(random_stream(runner.seed, Stream.FIRST_EPISODES).random(runner.num_envs))
            )
        return [self._recorder.playing[emulator] for emulator in range(runner.num_envs)]

    def begin(self, iteration: int, finish_episodes: bool = False) -> None:
        """Starts an iteration's shard. `Recorder.start_shard` says what `finish_episodes` does."""
        rng = random_stream(self._runner.seed, Stream.ACTING, iteration)
        self._chance = Chance(self._policy.spec, self._runner.num_envs, rng)
        self._recorder.start_shard(self._runner.training_steps, finish_episodes=finish_episodes)
        self.recent_return: float | None = None

    @property
    def steps(self) -> int:
        """The steps taken in this iteration."""
        return self._recorder.steps

    @property
    def shard_is_full(self) -> bool:
        return self._recorder.shard_is_full

    def act(self, weights: Weights, epsilon: float, watch: Stopwatch, threads: int | None = None) -> Move:
        """Chooses an action for each emulator and sends it. The previous step is logged while the emulators run."""
        policy, states = self._policy, self._recorder.stacks.frames
        draws = self._chance.draw()
        seed, learns = draws.network_seed, self._learns
        if self._keeps_values:
            q_values = policy.preferences(weights, states, threads, self._memo, seed, learns)
            self.values, probabilities = q_values.max(axis=1), policy.explore(q_values, epsilon)
        else:
            probabilities = policy.probabilities(weights, states, epsilon, threads, self._memo, seed, learns)
        move = draws.move(probabilities)
        watch.lap("acting")
        self._recorder.send(move)
        watch.lap("emulating")
        self._recorder.write()
        watch.lap("logging")
        return move

    def log(self, move: Move, watch: Stopwatch) -> list[EpisodeLog]:
        """Waits for the emulators, and hands their step to the recorder. Returns the episodes that have begun."""
        assert self._pool
        starts = self._pool.receive()
        watch.lap("emulating")
        begun = self._recorder.record(move, starts)
        if begun:
            self.recent_return = _mean_return(self._recorder.finished[-_RECENT_EPISODES:])
        return begun

    def lost_lives(self) -> list[int]:
        """Returns the emulators that lost a life in the last step, or none unless `terminal_on_life_loss` is set."""
        assert self._pool
        return np.flatnonzero(self._pool.lost_life).tolist() if self._reports_lives else []

    def metrics(self) -> Record:
        finished = self._recorder.finished
        return {
            "train_steps": self.steps,
            "train_episodes": len(finished),
            "train_return": _mean_return(finished),
        }

    def take_finished(self) -> list[EpisodeLog]:
        """Hands over the episodes that have ended, which are the next shard."""
        return self._recorder.take_finished()

    def arrays(self) -> dict[str, Array]:
        """Returns the arrays from which a resume restores the unfinished episodes."""
        return self._recorder.arrays()

    def close(self) -> None:
        if self._pool:
            self._pool.close()


def _mean_return(episodes: list[EpisodeLog]) -> float:
    return float(np.mean([episode.raw_return for episode in episodes]))
