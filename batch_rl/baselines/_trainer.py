"""The online loop: act, learn while the emulators step, and log."""

from typing import Any

import numpy as np

from batch_rl.agents._compute import choose_compute
from batch_rl.agents._exploration import linear_epsilon
from batch_rl.agents._learner import Learner
from batch_rl.agents._policy import Policy, Weights
from batch_rl.baselines._recorder import Recorder
from batch_rl.baselines._replay import PrioritizedReplay, Replay
from batch_rl.baselines._rounds import Rounds
from batch_rl.dataset._episode import BlockEpisode
from batch_rl.dataset._files import Array
from batch_rl.dataset._manifest import Manifest
from batch_rl.dataset._shard import Shard, StoredEpisode
from batch_rl.dataset._shard_writer import write_shard
from batch_rl.envs._pool import Pool
from batch_rl.experiment._acting import Chance, Stream, count_workers, random_stream, reset_seeds
from batch_rl.experiment._environment import online_environment
from batch_rl.experiment._loop import OnStep
from batch_rl.experiment._machine import library_versions
from batch_rl.experiment._metrics import Record, Stopwatch
from batch_rl.experiment._program import StopFlag
from batch_rl.experiment._saved import load_policy, named_arrays
from batch_rl.experiment._settings import Config
from batch_rl.experiment._store import Checkpoint, Store
from batch_rl.experiment._wording import counted

_RECENT_EPISODES = 20  # That the progress bar's return is the mean of.


class OnlineTrainer:
    """A learning agent, a frozen policy or a random one. Writes nothing until it is started."""

    parts = ("emulating", "acting", "sampling", "learning", "logging", "evaluating")

    def __init__(self, config: Config):
        self.config = config
        runner, agent = config.runner, config.agent
        spec = online_environment(config)
        self.policy = Policy(agent, spec, choose_compute(runner.compute_path))
        self.manifest = Manifest(
            environment=spec,
            agent=agent.name,
            seed=runner.seed,
            num_envs=runner.num_envs,
            settings=config.bindings,
            planned_iterations=runner.num_iterations,
        )
        self._workers = count_workers(runner.num_workers, spec, runner.num_envs, self.policy.compute)
        self._learner: Learner | None = None
        self._frozen: Weights = None
        if agent.network and not runner.behaviour_policy:
            self._learner = Learner(agent, config.optimizer, self.policy, runner.seed)
            self._learner.check()
        self._replay = (PrioritizedReplay if agent.replay_scheme == "prioritized" else Replay)(
            agent, runner.num_envs
        )
        self._rounds = self._learner and Rounds(
            agent, runner.num_envs, self._workers, self._learner, self._replay, self.policy.compute
        )
        self._pool: Pool | None = None

    def describe(self) -> list[str]:
        runner = self.config.runner
        iterations, emulators = (
            counted(runner.num_iterations, "iteration"),
            counted(runner.num_envs, "emulator"),
        )
        return [f"Plan: {iterations} of {runner.training_steps:,} steps, on {emulators}"]

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        runner = self.config.runner
        self._pool = Pool(self.policy.spec, runner.num_envs, self._workers)
        self._recorder = Recorder(self._pool)
        if self._learner and checkpoint:
            self._learner.state = checkpoint.saved.tree("learner", self._learner.state_shapes())
        elif self._learner:
            self._learner.initialise()
        elif checkpoint:
            self._frozen = checkpoint.saved.tree("weights", self.policy.weight_shapes())
        elif runner.behaviour_policy:
            saved = load_policy(runner.behaviour_policy)
            self._frozen = saved.weights(self.policy)
            if saved.environment.game != self.policy.spec.game:
                print(f"Note: {saved.saved.path} was trained on another game, {saved.environment.game}.")

        # Saved emulator states are tied to the version of ale-py, which would accept a foreign one silently.
        saved_ale = checkpoint and checkpoint.saved.record["platform"]["ale-py"]
        if checkpoint and (saved_ale == library_versions()["ale-py"] or self.policy.spec.kind != "atari"):
            self._recorder.restore(checkpoint.saved.arrays, stop)
        else:
            if checkpoint:
                print(f"Note: The unfinished episodes were begun by ale-py {saved_ale}, and are dropped.")
            self._recorder.begin(
                reset_seeds(random_stream(runner.seed, Stream.FIRST_EPISODES).random(runner.num_envs))
            )
        self._replay.tick = checkpoint.saved.record["tick"] if checkpoint else 0
        if self._learner and checkpoint:
            self._replay.restore(
                self._replay.tick, self._recent_episodes(checkpoint), checkpoint.saved.arrays
            )
        elif self._learner:
            for emulator, episode in self._recorder.playing.items():
                self._replay.add(emulator, episode)

    def _recent_episodes(self, checkpoint: Checkpoint) -> list[list[BlockEpisode]]:
        """Per emulator, the episodes that cover the replay window, read back from the newest shards."""
        playing = self._recorder.playing
        episodes: list[list[BlockEpisode]] = [[playing[i]] for i in sorted(playing)]
        lacking = [self._replay.window - own[0].length for own in episodes]
        for info in reversed(checkpoint.manifest.shards):
            if max(lacking) <= 0:
                break
            shard = Shard(checkpoint.folder, checkpoint.manifest, info)
            shard.preload()
            (emulators,) = shard.read_sidecar("episode_emulator")
            for number, emulator in reversed(list(enumerate(emulators.tolist()))):
                if lacking[emulator] > 0:
                    episodes[emulator].append(StoredEpisode(shard, number))
                    lacking[emulator] -= episodes[emulator][-1].length
        return [own[::-1] for own in episodes]

    def train(self, iteration: int, watch: Stopwatch, on_step: OnStep) -> Record:
        runner, policy = self.config.runner, self.policy
        pool, recorder, replay, learner = self._pool, self._recorder, self._replay, self._learner
        assert pool
        chance = Chance(policy.spec, pool.size, random_stream(runner.seed, Stream.ACTING, iteration))
        rounds, threads = self._rounds, None
        if rounds:
            rounds.begin(random_stream(runner.seed, Stream.SAMPLING, iteration))
            threads = rounds.acting_threads
        first_tick = replay.tick
        recent_return = None
        while recorder.finished_steps < runner.training_steps:
            epsilon = self._epsilon()
            weights = learner.state.online if learner else self._frozen
            move = chance.move(policy.probabilities(weights, recorder.stacks.frames, epsilon, threads))
            watch.lap("acting")
            pool.send(move.actions, move.stuck, move.seeds)
            watch.lap("emulating")
            if rounds:
                rounds.work(watch)
            begun = pool.receive()
            watch.lap("emulating")
            opened = recorder.record(move, begun)
            replay.tick += 1
            if opened:
                recent_return = float(np.mean([e.raw_return for e in recorder.finished[-_RECENT_EPISODES:]]))
                for episode in opened if learner else ():
                    replay.add(episode.emulator, episode)
            on_step((replay.tick - first_tick) * pool.size, recent_return)
            watch.lap("logging")
        if rounds:
            rounds.finish()
        learned = learner.take_metrics() if learner else {}
        watch.lap("learning")
        return {
            "steps": replay.tick * pool.size,
            "train_steps": (replay.tick - first_tick) * pool.size,
            "train_episodes": len(recorder.finished),
            "train_return": float(np.mean([episode.raw_return for episode in recorder.finished])),
            "epsilon": self._epsilon(),
            "updates": rounds.updates if rounds else 0,
            **learned,
        }

    def _epsilon(self) -> float:
        agent = self.config.agent
        if not self._learner:
            return agent.epsilon_train if agent.network else 1.0
        steps = self._replay.tick * self.config.runner.num_envs
        return linear_epsilon(
            steps, agent.min_replay_history, agent.epsilon_decay_period, agent.epsilon_train
        )

    def write_data(self, store: Store, platform: dict[str, Any]) -> Manifest:
        manifest, episodes = store.manifest, self._recorder.take_finished()
        return manifest.with_shard(
            write_shard(store.folder, manifest.iterations, manifest.num_rows, episodes, platform)
        )

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Array]]:
        if self._learner:
            agent = {**named_arrays("learner", self._learner.state), **self._replay.arrays()}
        else:
            agent = named_arrays("weights", self._frozen)
        return {"tick": self._replay.tick}, {**agent, **self._recorder.arrays()}

    def weights(self) -> Weights:
        return self._learner.snapshot() if self._learner else self._frozen

    def close(self) -> None:
        if self._rounds:
            self._rounds.close()
        if self._pool:
            self._pool.close()
