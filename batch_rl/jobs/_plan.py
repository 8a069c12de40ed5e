"""Turns a launch's request into checked jobs. Nothing is written here.

Jobs read frozen files: copies of the config and of the user's code as they were at launch, which later edits cannot
change.
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from batch_rl.config.environment import described_environment, offline_environment
from batch_rl.config.load import load_config, shorthands
from batch_rl.config.settings import Config
from batch_rl.config.settle import settle
from batch_rl.config.text import gin_text
from batch_rl.dataset.reader import open_runs, read_runs
from batch_rl.envs.games import GAMES, parse_game
from batch_rl.errors import UserError
from batch_rl.jobs._data import names_its_shards, refuse_running, refuse_unfinished
from batch_rl.jobs._job import Job, read_record
from batch_rl.jobs.cost import Needs, count_files, disk_range, random_play
from batch_rl.jobs.request import MAX_JOBS, Request, parse_seeds
from batch_rl.replay.selection import pin_runs
from batch_rl.runs.identity import existing_run, finished_so_far, run_folder
from batch_rl.runs.policies import load_policy
from batch_rl.runs.store import plan_resume
from batch_rl.runs.survey import has_results
from batch_rl.storage.discovery import full_path, runs_under, subfolders
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, Run, read_manifest
from batch_rl.training.loop import Trainer
from batch_rl.training.parents import check_environment
from batch_rl.training.run import build_trainer
from batch_rl.usercode.modules import frozen_code, short_checksum


class _Game(NamedTuple):
    folder_name: str
    typed: str | None  # For --game, as typed, since an id's version can imply a sticky setting.


class _Size(NamedTuple):
    steps: int
    mean_return: float


class Findings:
    """Keeps whatever is slow to find out, so that a sweep's plans find it out once."""

    def __init__(self) -> None:
        self.environment = functools.cache(described_environment)
        self.bytes_per_step = functools.cache(lambda spec: random_play(spec).bytes_per_step)
        self.runs = functools.cache(read_runs)
        self._sizes: dict[tuple[Path, str, bool, int], _Size] = {}

    def subset(self, data: Path, config: Config) -> _Size:
        """Checks a subset on one job's data, since `shards:0-9`, say, may fit one game's data but not another's."""
        key = _, subset, mixed, seed = data, config.data.subset, config.data.allow_mixed, config.runner.seed
        if key not in self._sizes:
            try:
                part = open_runs(self.runs(data), allow_mixed=mixed).subset(subset, seed=seed)
            except UserError as error:
                raise UserError(f"{data}: {error}") from None
            self._sizes[key] = _Size(part.num_steps, float(part.returns.mean()))
        return self._sizes[key]


class Plan:
    """Holds a job for each game and seed, checked against the config and against what its folder already holds."""

    def __init__(
        self,
        request: Request,
        label: str,
        frozen_folder: Path,
        findings: Findings,
        like: "Plan | None" = None,
    ):
        """Checks the jobs. If `like` is given, its agent has passed the checks for this one, and none is built."""
        self._findings = findings
        jax.config.update("jax_platforms", "cpu")  # Checking a config must not hold a GPU.
        self._request, self._label, self._frozen_folder = request, label, frozen_folder
        self.frozen: dict[Path, str] = {}  # The files that the jobs read, with their text.
        self.notes: list[str] = []
        self.root = run_folder(request.root).root
        # Several checks ask what a job's folder holds, and a long run's manifest is slow to read.
        self._begun = functools.cache(lambda place: finished_so_far(run_folder(self.root / place)))
        self._data_root = full_path(request.replay_root) if request.replay_root else None
        self._init_root = full_path(request.init_root) if request.init_root else None
        self._offline = self._data_root is not None and not request.online
        if request.subset and not self._data_root:
            raise UserError("--subset applies to offline runs. Add --replay_root, or drop it.")
        self._seeds = seeds = parse_seeds(request.seeds)
        games = self._games()
        if len(seeds) * len(games) > MAX_JOBS:
            raise UserError(f"That is more than the limit of {MAX_JOBS:,} jobs. Launch fewer at a time.")
        self._configs = {game: self._config(game) for game in games}
        first = games[0]
        self.config = self._configs[first]
        whole = [run for game in games for seed in seeds for run in self._whole_runs(game, seed)]
        refuse_unfinished(whole, self.config.data.subset)
        data, place = self._data(first, seeds[0]), f"{first.folder_name}/{seeds[0]}"
        with self.config.activated():
            self._trainer: Trainer = like._trainer if like else self._build_trainer(data, place)
            self._weight_shapes = self._trainer.policy.weight_shapes()
            self.jobs = [self._job(game, seed) for game in games for seed in seeds]
        self.checked = self._trainer.config  # It knows which bindings the agent reads.
        self.cpu_note = self._trainer.policy.compute.note
        self.notes += (self.config if like else self.checked).notes
        self.notes += self._trainer.notes if self._init_root else ()
        if data and self._offline and not self._begun(place):
            size = findings.subset(data, self.config)
            self.notes.append(
                f"{place} learns from {size.steps:,} steps (subset {self.config.data.subset}) with a mean "
                f"return of {size.mean_return:,.1f}. Each job's log.txt has its own."
            )

    @property
    def effective_text(self) -> str:
        """The config without the bindings that have no effect."""
        read = {key: value for key, value in self.config.bindings.items() if key not in self.checked.unread}
        return gin_text(self.config.imports, read)

    def _build_trainer(self, data: Path | None, place: str) -> Trainer:
        folder = run_folder(self.root / place)
        trainer = build_trainer(self.config, [data] if data else None, folder, self._initial(place))
        trainer.close()
        return trainer

    def _games(self) -> list[_Game]:
        text = self._request.games
        if text is None and (root := self._data_root or self._init_root):
            names = [
                path.name
                for path in subfolders(root)
                if runs_under(path, 1) and not RunFolder(path).manifest.exists()
            ]
            if not names:
                raise UserError(f"{root} holds no runs at GAME/SEED. Name the --root of an earlier launch.")
            # An offline run takes its game from the data. An online one is told it, if that is an Atari game.
            atari = (
                not self._offline
                and read_manifest(runs_under(root / names[0], 1)[0]).environment.kind == "atari"
            )
            return [_Game(name, name if atari else None) for name in names]
        if text is None:
            environment = self._config(_Game("", None)).environment
            return [_Game(environment.game_name or str(environment.gym_id).replace("/", "_"), None)]
        typed = (
            GAMES
            if text.strip().lower() == "all"
            else [name.strip() for name in text.split(",") if name.strip()]
        )
        if not typed:
            raise UserError("--games is empty. Write it like --games=Breakout,Pong, or --games=all.")
        return list({(name := parse_game(game).name): _Game(name, game) for game in typed}.values())

    def _config(self, game: _Game) -> Config:
        request = self._request
        return load_config(
            request.gin_files,
            request.gin_bindings,
            offline=self._offline,
            agent_name=request.agent_name,
            overrides=shorthands(
                game=game.typed,
                seed=self._seeds[0],
                sticky_actions=request.sticky_actions,
                subset=request.subset,
            ),
            trust=request.trust,
        )

    def _data(self, game: _Game, seed: int) -> Path | None:
        path = self._data_root and self._data_root / game.folder_name / str(seed)
        if path and not path.exists():
            raise UserError(
                f"{path} does not exist, and seed {seed} would learn from it. "
                "Name the datasets that you have with --games and --seeds."
            )
        return path

    def _initial(self, place: str) -> Path | None:
        """Returns the policy file that a new run starts from, or None if it needs none.

        The job is given a file and not its run's folder, whose newest policy could change before the job starts.
        """
        if not self._init_root or self._begun(place):
            return None
        refuse_running(self._init_root / place)
        return load_policy(self._init_root / place).saved.path

    def _environment(self, game: _Game) -> EnvironmentSpec:
        config = self._configs[game]
        return self._findings.environment(config.environment, config.runner.max_steps_per_episode)

    def _whole_runs(self, game: _Game, seed: int) -> list[Run]:
        """Returns the runs that a job would take as it finds them. One that has begun keeps to the shards it had."""
        data = self._data(game, seed)
        if not data or names_its_shards(self._configs[game].data.subset):
            return []
        return [] if self._begun(f"{game.folder_name}/{seed}") else self._findings.runs(data)

    def _job(self, game: _Game, seed: int) -> Job:
        place, config, data = f"{game.folder_name}/{seed}", self._configs[game], self._data(game, seed)
        folder, runs = run_folder(self.root / place), self._findings.runs(data) if data else []
        if found := self._begun(place):
            spec = (
                offline_environment(config, runs[0][1].environment)[0]
                if self._offline
                else self._environment(game)
            )
            config = settle(config, spec, found)
            settings = {**config.bindings, "Runner.seed": str(seed)}
            wanted = dataclasses.replace(self._trainer.manifest, environment=spec, settings=settings)
            existing_run(folder, wanted, config.own_defaults)
        elif self._offline:
            offline_environment(config, runs[0][1].environment)
        elif data:
            check_environment(f"The data in {data}", runs[0][1].environment, self._environment(game))
        elif config.environment.mode is not None or config.environment.difficulty is not None:
            self._environment(game)  # Each game has modes of its own.
        if data and not found and config.data.subset != "all":
            self._findings.subset(data, config)
        if (initial := self._initial(place)) and not self._offline:
            check_environment(
                f"The policy {initial}", load_policy(initial).environment, self._environment(game)
            )
            # The schedule depends on what was typed, which the job cannot tell from its frozen file.
            config = settle(config, self._environment(game), None, inherits=True)
        if found and found.fixed_data:
            pin_runs(runs, found.data_runs, folder)
        done = found.iterations if found else 0
        cores = (found.last_platform.cores if found else None) or read_record(folder).cores
        module = f"batch_rl.{'fixed_replay' if self._offline else 'baselines'}.train"
        start = (
            sys.executable,
            "-m",
            module,
            *_flags(base_dir=folder.root, replay_dir=data, init_checkpoint_dir=initial),
        )
        end = (
            f"--seed={seed}",
            *(["--trust"] if self._request.trust else []),
            *_flags(wandb=self._request.wandb or None),
        )
        code = self._freeze("code", ".json", frozen_code(config.sources)) if config.sources else ""
        return Job(
            name=os.path.join(self._label, place),
            path=str(folder.root),
            command=(
                *start,
                f"--gin_files={self._freeze(game.folder_name, '.gin', _frozen_text(config, found is not None))}",
                *end,
            ),
            iterations=config.runner.num_iterations,
            training_steps=config.runner.training_steps,
            finished=found is not None and _is_finished(folder, found, config.runner.num_iterations),
            cores=cores if done else None,
            code=str(code),
            by_hand=(*start, *self._typed_flags(game), *end, *self._sticky_flags()),
            data=tuple(
                (str(run.root), len(manifest.shards)) for run, manifest in self._whole_runs(game, seed)
            ),
        )

    def _freeze(self, name: str, suffix: str, text: str) -> Path:
        """Adds a file to `frozen`, and returns its path.

        The name includes a checksum of the text, so a later launch never changes what a waiting job will read.
        """
        path = self._frozen_folder / f"{name}.{short_checksum(text.encode())}{suffix}"
        self.frozen[path] = text
        return path

    def _typed_flags(self, game: _Game) -> list[str]:
        request = self._request
        return [
            *(f"--gin_files={path}" for path in request.gin_files),
            *(f"--gin_bindings={binding}" for binding in request.gin_bindings),
            *_flags(agent_name=request.agent_name, subset=request.subset, game=game.typed),
        ]

    def _sticky_flags(self) -> list[str]:
        sticky = self._request.sticky_actions
        return [] if sticky is None else [f"--{'' if sticky else 'no'}sticky_actions"]

    def needs(self) -> Iterator[Needs]:
        """Estimates what each game's runs will take when finished, by playing it briefly."""
        weight_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._weight_shapes))
        seeds = len(self._seeds)
        for game, config in self._configs.items():
            frames = 0 if self._offline else self._findings.bytes_per_step(self._environment(game))
            low, high = disk_range(config, frames, weight_bytes)
            yield Needs(seeds, seeds * low, seeds * high, seeds * count_files(config, offline=self._offline))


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


def _flags(**values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def _frozen_text(config: Config, begun: bool) -> str:
    """Returns the config text for a job, with any behaviour policy named by its file.

    If it were named by its run's folder, the newest policy there could change before the job starts.
    """
    path = config.runner.behaviour_policy
    if not path or begun:
        return config.text
    file = str(load_policy(path).saved.path)
    return gin_text(config.imports, {**config.bindings, "Runner.behaviour_policy": repr(file)})
