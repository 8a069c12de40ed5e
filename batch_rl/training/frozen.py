"""The trainer for an online run in which nothing learns: a saved policy or a random one plays, and is logged."""

import dataclasses
import itertools
import sys

from batch_rl.agents.policy import Policy, Weights
from batch_rl.config.environment import online_environment
from batch_rl.config.settings import Config
from batch_rl.config.settle import settle
from batch_rl.config.unread import check_reads
from batch_rl.errors import UserError
from batch_rl.play.driver import Quota
from batch_rl.play.recorder import in_order_of_start
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.runs.identity import existing_run, finished_so_far
from batch_rl.runs.policies import SavedPolicy, load_policy
from batch_rl.runs.saved import Saved, named_arrays
from batch_rl.runs.survey import newest_checkpoint
from batch_rl.storage.discovery import full_path
from batch_rl.storage.layout import RunFolder, numbered_files
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.metrics_file import Metrics
from batch_rl.storage.provenance import Player
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag
from batch_rl.training.loop import OnStep, Stopwatch
from batch_rl.training.online import PlayingTrainer
from batch_rl.training.parents import check_policy


class FrozenTrainer(PlayingTrainer):
    def __init__(self, config: Config, folder: RunFolder | None = None, loaded: SavedPolicy | None = None):
        """Checks the policy, and reads it unless it is `loaded`. Starts no emulator and writes nothing."""
        spec, begun = online_environment(config), finished_so_far(folder) if folder else None
        config = settle(config, spec, begun)
        policy = Policy(config.agent, spec, config.runner.compute())
        config = check_reads(config, spec)
        super().__init__(config, policy)
        self._player.epsilon = config.agent.epsilon_train if config.agent.network else 1.0
        self.notes: list[str] = []
        self._steps = 0  # In the whole run.
        # A shard that was cut short, and is lost, must come out the same.
        self._cut_short = range(begun.cut_short if begun else 0)
        if path := config.runner.behaviour_policy:
            saved, player = None, begun.parent(Player) if begun else None
            if folder and begun and existing_run(folder, self.manifest, config.own_defaults):
                saved = _own_copy(folder, begun)
            if saved and begun:
                _check_same_policy(path, loaded, saved, begun)
            else:
                given = loaded or load_policy(path)
                self.notes += check_policy(given, self.policy, config, any_game=True)
                saved, player = given.saved, Player(checksum=given.checksum, iteration=given.iteration)
            self._player.weights = saved.tree("weights", self.policy.weight_shapes())
            player = player or Player(checksum=saved.checksum("weights"))
            self.manifest = dataclasses.replace(self.manifest, parents=(player,))

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        if checkpoint:
            self._steps = checkpoint.record.metrics["steps"]
        super().start(checkpoint, stop)

    def train(self, iteration: int, watch: Stopwatch, on_step: OnStep) -> Metrics:
        runner, recorder, is_cut_short = self.config.runner, self._recorder, iteration in self._cut_short
        quota = Quota(runner.num_envs, sys.maxsize if is_cut_short else runner.training_steps)
        for steps in self._driver.play(self._randomness(iteration), quota.must_rest, watch.lap):
            on_step(steps, recorder.recent_return)
            watch.lap("logging")
            if is_cut_short and recorder.finished_steps >= runner.training_steps:
                break
        if not is_cut_short:
            recorder.finished = in_order_of_start(recorder.finished)
        self._steps += steps
        played = self._playing_metrics(steps)
        return {"steps": self._steps, **played, "epsilon": self._player.epsilon, "updates": 0}

    def checkpoint(self) -> tuple[int, dict[str, Array]]:
        return 0, {**named_arrays("weights", self._player.weights), **self._recorder.arrays()}

    def weights(self) -> Weights:
        return self._player.weights


def _own_copy(folder: RunFolder, manifest: Manifest) -> Saved | None:
    """Returns the run's newest checkpoint. It holds the policy's weights, whose original file may be gone."""
    checkpoint = newest_checkpoint(folder, manifest, manifest.iterations)
    return checkpoint.saved if checkpoint else None


def _check_same_policy(path: str, loaded: SavedPolicy | None, own: Saved, manifest: Manifest) -> None:
    """Raises if `path` exists but lacks the weights that the run began with. In a run, any policy may match."""
    if not (named := full_path(path)).exists():
        return
    newest = loaded or load_policy(named)
    run = newest.run if named.is_dir() else None
    older = [*numbered_files(run.policies), *numbered_files(run.checkpoints)][::-1] if run else []
    candidates = itertools.chain([newest], (load_policy(file) for _, file in older))
    if own.checksum("weights") not in (candidate.checksum for candidate in candidates):
        raise UserError(
            f"This run was begun with another policy than {path}: the one then at "
            f"{manifest.settings['Runner.behaviour_policy']}. Name that one to resume, or use another folder."
        )
