"""The trainer for an online run in which nothing learns: a saved policy or a random one plays, and is logged."""

import dataclasses
import sys

from batch_rl.agents.policy import Weights
from batch_rl.config.environment import online_environment
from batch_rl.config.settings import Config
from batch_rl.errors import UserError
from batch_rl.play.driver import Quota
from batch_rl.play.recorder import in_order_of_start
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.runs.identity import existing_run
from batch_rl.runs.policies import load_policy
from batch_rl.runs.saved import named_arrays
from batch_rl.runs.survey import newest_checkpoint
from batch_rl.storage.metrics_file import Metrics
from batch_rl.storage.provenance import Player
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag
from batch_rl.training.online import PlayingTrainer
from batch_rl.training.parents import check_policy, could_hold
from batch_rl.training.trainer import OnStep, RunPaths


class FrozenTrainer(PlayingTrainer):
    learns = False

    def __init__(self, config: Config, paths: RunPaths):
        if paths.replay_dirs or paths.init_checkpoint_dir:
            raise UserError("Nothing learns in this run. Drop --replay_dir and --init_checkpoint_dir.")
        super().__init__(config, paths, online_environment(config), data=None)
        self._player.epsilon = self.config.agent.epsilon_train if self.config.agent.network else 1.0
        if path := config.runner.behaviour_policy:
            self._take_policy(path, paths)

    def _take_policy(self, path: str, paths: RunPaths) -> None:
        """Takes the weights from the run's newest checkpoint if it has one, since their original file may be gone."""
        folder = paths.folder
        begun = folder and existing_run(folder, self.manifest, self.config.own_defaults)
        if folder and begun and (checkpoint := newest_checkpoint(folder, begun, begun.iterations)):
            saved, first_path = checkpoint.saved, begun.settings["Runner.behaviour_policy"].strip("'")
            player = begun.parent(Player) or Player(checksum=saved.checksum("weights"))
            if not could_hold(path, player, first_path):
                raise UserError(
                    f"This run was begun with another policy than {path}: the one then at {first_path}. "
                    "Name that one to resume, or use another folder."
                )
        else:
            given = paths.behaviour_policy or load_policy(path)
            self.notes += check_policy(given, self.policy, self.config, any_game=True)
            saved, player = given.saved, Player(checksum=given.checksum, iteration=given.iteration)
        self._player.weights = saved.tree("weights", self.policy.weight_shapes())
        self.manifest = dataclasses.replace(self.manifest, parents=(player,))

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        self._steps = checkpoint.record.metrics["steps"] if checkpoint else 0  # In the whole run.
        self._start_emulators(checkpoint, stop)

    def train(self, iteration: int, on_step: OnStep) -> Metrics:
        runner, recorder = self.config.runner, self._recorder
        # A shard that was cut short, and is lost, must come out the same.
        is_cut_short = self._begun and iteration < self._begun.cut_short
        quota = Quota(runner.num_envs, sys.maxsize if is_cut_short else runner.training_steps)
        for steps in self._driver.play(self._randomness(iteration), quota.must_rest):
            on_step(steps, recorder.recent_return)
            self.watch.lap("logging")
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
