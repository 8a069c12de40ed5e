"""Checks one game and seed against its folder, its data and its first policy, and makes a job of it."""

import dataclasses
import functools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from batch_rl.config.environment import described_environment, offline_environment
from batch_rl.config.settings import Config
from batch_rl.config.settle import settle
from batch_rl.config.text import gin_text
from batch_rl.dataset.reader import open_runs, read_runs
from batch_rl.errors import UserError
from batch_rl.jobs._data import names_its_shards, refuse_running
from batch_rl.jobs._frozen import FrozenFiles
from batch_rl.jobs._job import Job, read_record
from batch_rl.jobs.cost import random_play
from batch_rl.jobs.request import Request
from batch_rl.replay.selection import pin_runs
from batch_rl.runs.identity import existing_run, finished_so_far, run_folder
from batch_rl.runs.policies import load_policy
from batch_rl.runs.store import plan_resume
from batch_rl.runs.survey import has_results
from batch_rl.storage.discovery import full_path, named_folder
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, Run, read_manifest
from batch_rl.training.parents import check_environment
from batch_rl.usercode.modules import frozen_code


class Game(NamedTuple):
    folder_name: str
    typed: str | None  # For --game, as typed, since an id's version can imply a sticky setting.


class Shared:
    """What all the jobs of a launch share: the files that they will read, and whatever is slow to find out."""

    def __init__(self, frozen: FrozenFiles):
        self.frozen = frozen
        self.environment = functools.cache(described_environment)
        self.bytes_per_step = functools.cache(lambda spec: random_play(spec).bytes_per_step)
        self.runs = functools.cache(read_runs)
        self.subset = functools.cache(self._subset)

    def _subset(self, data: Path, subset: str, allow_mixed: bool, seed: int) -> str:
        try:
            part = open_runs(self.runs(data), allow_mixed=allow_mixed).subset(subset, seed=seed)
        except UserError as error:
            raise UserError(f"{data}: {error}") from None
        return f"{part.num_steps:,} steps (subset {subset}) with a mean return of {part.returns.mean():,.1f}"


@dataclass
class Draft:
    """A job before it is checked. Its properties read the disk when first asked, and may raise a UserError."""

    request: Request
    game: Game
    seed: int
    config: Config  # The game's, which has the launch's first seed.
    shared: Shared

    @property
    def place(self) -> str:
        return f"{self.game.folder_name}/{self.seed}"

    @functools.cached_property
    def folder(self) -> RunFolder:
        return run_folder(full_path(self.request.root) / self.place)

    @functools.cached_property
    def begun(self) -> Manifest | None:
        """The manifest of the run in its folder, if that has finished an iteration."""
        return finished_so_far(self.folder)

    @functools.cached_property
    def data(self) -> Path | None:
        if not self.request.replay_root:
            return None
        if dataset := self.request.one_dataset:
            return dataset.root
        if not (path := named_folder(self.request.replay_root) / self.place).exists():
            raise UserError(
                f"{path} does not exist, and seed {self.seed} would learn from it. "
                "Name the datasets that you have with --games and --seeds."
            )
        return path

    @functools.cached_property
    def first_policy(self) -> Path | None:
        """The policy that a new run starts from. It is a file, since a run's newest could change while a job waits."""
        if not self.request.init_root or self.begun:
            return None
        refuse_running(parent := full_path(self.request.init_root) / self.place)
        return load_policy(parent).saved.path

    @property
    def environment(self) -> EnvironmentSpec:
        return self.shared.environment(self.config.environment, self.config.runner.max_steps_per_episode)

    @property
    def whole_runs(self) -> list[Run]:
        """The runs that it would take as it finds them. One that has begun keeps to the shards that it had."""
        if not self.data or names_its_shards(self.config.data.subset) or self.begun:
            return []
        return self.shared.runs(self.data)

    def describe_subset(self) -> str:
        """Returns the subset's size in words. That checks it too: `shards:0-9` may fit only some games' data."""
        wanted = self.config.data
        return self.shared.subset(self.data, wanted.subset, wanted.allow_mixed, self.config.runner.seed)

    def job(self, label: str, model: Manifest) -> Job:
        """Returns the checked job. `model` is the manifest of any run of its agent, and `label` names its sweep."""
        begun, frozen = self.begun, self.shared.frozen
        config = self._check_resume(begun, model) if begun else self._check_start()
        code = frozen.add("code", ".json", frozen_code(config.sources)) if config.sources else ""
        text = config.text if begun else _with_player_file(config)
        gin_file = frozen.add(self.game.folder_name, ".gin", text)
        return Job(
            name=os.path.join(label, self.place),
            path=str(self.folder.root),
            command=self._command([f"--gin_files={gin_file}"]),
            iterations=config.runner.num_iterations,
            training_steps=config.runner.training_steps,
            finished=begun is not None and _is_finished(self.folder, begun, config.runner.num_iterations),
            cores=(begun.last_platform.cores or read_record(self.folder).cores) if begun else None,
            code=str(code),
            by_hand=self._typed_command(),
            data=tuple((str(run.root), len(manifest.shards)) for run, manifest in self.whole_runs),
        )

    def _check_resume(self, begun: Manifest, model: Manifest) -> Config:
        runs = self.shared.runs(self.data) if self.data else []
        offline = self.request.offline
        spec = offline_environment(self.config, runs[0][1].environment)[0] if offline else self.environment
        config = settle(self.config, spec, begun)
        # A sweep may bind a part that only some of its agents call. The others' runs do not record that.
        unread = config.indirect - model.settings.keys() - begun.settings.keys()
        settings = {key: value for key, value in config.bindings.items() if key not in unread}
        settings["Runner.seed"] = str(self.seed)
        wanted = dataclasses.replace(model, environment=spec, settings=settings)
        existing_run(self.folder, wanted, config.own_defaults)
        if begun.fixed_data:
            pin_runs(runs, begun.data_runs, self.folder)
        return config

    def _check_start(self) -> Config:
        config = self.config
        if self.data:
            logged = self.shared.runs(self.data)[0][1].environment
            if self.request.offline:
                offline_environment(config, logged)
            else:
                check_environment(f"The data in {self.data}", logged, self.environment)
            if config.data.subset != "all":
                self.describe_subset()
        elif config.environment.mode is not None or config.environment.difficulty is not None:
            _ = self.environment  # Each game has modes of its own.
        if not (policy := self.first_policy) or self.request.offline:
            return config
        check_environment(f"The policy {policy}", load_policy(policy).environment, self.environment)
        # The schedule depends on what was typed, which the job cannot tell from its frozen file.
        return settle(config, self.environment, None, inherits=True)

    def _command(self, config_flags: Sequence[str]) -> tuple[str, ...]:
        request = self.request
        return (
            sys.executable,
            "-m",
            f"batch_rl.{'fixed_replay' if request.offline else 'baselines'}.train",
            *_flags(base_dir=self.folder.root, replay_dir=self.data, init_checkpoint_dir=self.first_policy),
            *config_flags,
            f"--seed={self.seed}",
            *(["--trust"] if request.trust else []),
            *_flags(wandb=request.wandb or None),
        )

    def _typed_command(self) -> tuple[str, ...]:
        request = self.request
        flags = [
            *(f"--gin_files={path}" for path in request.gin_files),
            *(f"--gin_bindings={binding}" for binding in request.gin_bindings),
            *_flags(agent_name=request.agent_name, subset=request.subset, game=self.game.typed),
        ]
        if request.sticky_actions is None:
            return self._command(flags)
        return (*self._command(flags), "--sticky_actions" if request.sticky_actions else "--nosticky_actions")


def _flags(**values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def _with_player_file(config: Config) -> str:
    """Returns a config's text with any behaviour policy named by its file, since its run's newest could change."""
    if not (path := config.runner.behaviour_policy):
        return config.text
    file = str(load_policy(path).saved.path)
    return gin_text(config.imports, {**config.bindings, "Runner.behaviour_policy": repr(file)})


def _is_finished(folder: RunFolder, found: Manifest, num_iterations: int) -> bool:
    """Whether a run has nothing left to do, judging by which of its files exist.

    If any is missing, `plan_resume` decides, and may raise a UserError.
    """
    last = found.iterations - 1
    whole = folder.checkpoint(last).exists() and not folder.missing_files(s.index for s in found.shards)
    if not whole:
        return not plan_resume(folder, found, num_iterations).redo
    listed = read_manifest(folder).iterations  # It may be one behind, until a resume writes it.
    return listed == found.iterations >= num_iterations and has_results(folder, last)
