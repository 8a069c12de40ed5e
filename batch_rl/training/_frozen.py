"""The trainer for an online run in which nothing learns: a saved policy or a random one plays, and is logged."""

import itertools
from typing import Any

from batch_rl.agents.policy import Policy, Weights
from batch_rl.config.environment import online_environment
from batch_rl.config.settings import Config
from batch_rl.dataset.discovery import full_path
from batch_rl.dataset.layout import RunFolder, numbered_files
from batch_rl.dataset.manifest import Manifest
from batch_rl.errors import UserError
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.runs.identity import existing_run
from batch_rl.runs.metrics import Record
from batch_rl.runs.saved import Saved, load, load_policy, named_arrays
from batch_rl.runs.store import Store
from batch_rl.runs.survey import newest_checkpoint
from batch_rl.system.arrays import Array
from batch_rl.system.program import StopFlag
from batch_rl.training._actor import Actor
from batch_rl.training._clock import Clock
from batch_rl.training.online import OnlineTrainer
from batch_rl.training.stopwatch import Stopwatch
from batch_rl.training.trainer import OnStep


class FrozenTrainer:
    parts = OnlineTrainer.parts  # So that all online runs have the same metrics.

    def __init__(self, config: Config, folder: RunFolder | None = None):
        """Reads and checks the policy. Starts no emulator and writes nothing."""
        self.config = config
        runner = config.runner
        self.policy = Policy(config.agent, online_environment(config), runner.compute())
        self.notes: list[str] = []
        self.origins: dict[str, Any] = {}
        self._weights: Weights = None
        self._actor = Actor(config, self.policy)
        self._clock = Clock(config.agent, runner.num_envs)
        self.manifest, self.plan = self._actor.manifest, self._actor.plan
        if path := runner.behaviour_policy:
            begun = existing_run(folder, self.manifest, config.own_defaults) if folder else None
            saved = _own_copy(folder, begun) if folder and begun else None
            if saved and begun:
                _check_same_policy(path, saved, begun)
            else:
                given = load_policy(path)
                if (game := given.environment.game) != self.policy.spec.game:
                    self.notes.append(f"{given.saved.path} was trained on another game, {game}.")
                saved = given.saved
            self._weights = saved.tree("weights", self.policy.weight_shapes())
            self.origins["behaviour_policy"] = saved.checksum("weights")

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        if checkpoint:
            self._clock.tick = checkpoint.saved.record["tick"]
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

    def write_data(self, store: Store, platform: dict[str, Any]) -> None:
        store.add_shard(self._actor.take_finished(), platform)

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return {"tick": self._clock.tick}, {**named_arrays("weights", self._weights), **self._actor.arrays()}

    def weights(self) -> Weights:
        return self._weights

    def close(self) -> None:
        self._actor.close()


def _own_copy(folder: RunFolder, manifest: Manifest) -> Saved | None:
    """Returns the run's newest checkpoint. It holds the policy's weights, whose original file may be gone."""
    checkpoint = newest_checkpoint(folder, manifest, manifest.iterations)
    return checkpoint.saved if checkpoint else None


def _check_same_policy(path: str, own: Saved, manifest: Manifest) -> None:
    """Raises if `path` exists but lacks the weights that the run began with. In a folder, any policy may match."""
    if not full_path(path).exists():
        return
    newest = load_policy(path)
    older = [] if full_path(path).is_file() else numbered_files(newest.saved.path.parent)[::-1]
    candidates = itertools.chain([newest.saved], (load(file) for _, file in older))
    if own.checksum("weights") not in (candidate.checksum("weights") for candidate in candidates):
        raise UserError(
            f"This run was begun with another policy than {path}: the one then at "
            f"{manifest.settings['Runner.behaviour_policy']}. Name that one to resume, or use another folder."
        )
