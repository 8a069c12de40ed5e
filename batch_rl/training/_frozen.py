"""An online run in which nothing learns: a saved policy plays, or a random one."""

from typing import Any

from batch_rl.agents.compute import choose_compute
from batch_rl.agents.policy import Policy, Weights
from batch_rl.config.environment import online_environment
from batch_rl.config.settings import Config
from batch_rl.dataset.manifest import Manifest
from batch_rl.runs.metrics import Record
from batch_rl.runs.saved import load_policy, named_arrays
from batch_rl.runs.store import Checkpoint, Store
from batch_rl.system.arrays import Array
from batch_rl.system.program import StopFlag
from batch_rl.training._actor import Actor
from batch_rl.training._clock import Clock
from batch_rl.training.online import OnlineTrainer
from batch_rl.training.stopwatch import Stopwatch
from batch_rl.training.trainer import OnStep


class FrozenTrainer:
    parts = OnlineTrainer.parts  # So that all online runs have the same metrics.

    def __init__(self, config: Config):
        self.config = config
        runner = config.runner
        self.policy = Policy(config.agent, online_environment(config), choose_compute(runner.compute_path))
        self.notes: list[str] = []
        self._weights: Weights = None
        self._actor = Actor(config, self.policy)
        self._clock = Clock(config.agent, runner.num_envs)
        self.manifest, self.plan = self._actor.manifest, [self._actor.plan]

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        if checkpoint:  # It has its own copy of the weights, so the policy's file may have gone.
            self._weights = checkpoint.saved.tree("weights", self.policy.weight_shapes())
            self._clock.tick = checkpoint.saved.record["tick"]
        elif path := self.config.runner.behaviour_policy:
            saved = load_policy(path)
            self._weights = saved.weights(self.policy)
            if saved.environment.game != self.policy.spec.game:
                print(f"Note: {saved.saved.path} was trained on another game, {saved.environment.game}.")
        self._actor.start(checkpoint, stop)

    def train(self, iteration: int, watch: Stopwatch, on_step: OnStep) -> Record:
        actor, agent = self._actor, self.config.agent
        epsilon = agent.epsilon_train if agent.network else 1.0
        actor.begin(iteration)
        while not actor.shard_is_full:
            actor.log(actor.act(self._weights, epsilon, watch), watch)
            self._clock.tick += 1
            on_step(actor.steps, actor.recent_return)
            watch.lap("logging")
        return {"steps": self._clock.steps, **actor.metrics(), "epsilon": epsilon, "updates": 0}

    def write_data(self, store: Store, platform: dict[str, Any]) -> Manifest:
        return self._actor.write_shard(store, platform)

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return {"tick": self._clock.tick}, {**named_arrays("weights", self._weights), **self._actor.arrays()}

    def weights(self) -> Weights:
        return self._weights

    def close(self) -> None:
        self._actor.close()
