"""From a launch's request to checked jobs. Nothing is written here."""

import dataclasses
import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from batch_rl.config.environment import offline_environment, online_environment
from batch_rl.config.load import load_config, shorthands
from batch_rl.config.settings import Config
from batch_rl.dataset.discovery import full_path, runs_under, subfolders
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.manifest import EnvironmentSpec, Manifest
from batch_rl.dataset.reader import read_runs
from batch_rl.envs.games import GAMES, parse_game
from batch_rl.errors import UserError
from batch_rl.jobs._job import Job, read_record
from batch_rl.jobs.cost import count_files, disk_range, random_play
from batch_rl.jobs.request import Request
from batch_rl.replay.selection import pin_runs
from batch_rl.runs.metrics import read_metrics
from batch_rl.runs.store import existing_run, run_folder
from batch_rl.training.run import build_trainer

MAX_JOBS = 10_000


def parse_seeds(text: str) -> list[int]:
    """Reads a range such as 1-5, a list such as 0,3, or a mix of them."""
    seeds: list[int] = []
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise UserError(f"Cannot read --seeds={text}. Write it like 1-5, or 0,3,7.")
        if len(seeds) + len(span) > MAX_JOBS:
            raise UserError(
                f"--seeds={text} is more than the limit of {MAX_JOBS:,} jobs. Launch fewer at a time."
            )
        seeds += span
    return list(dict.fromkeys(seeds))


class _Game(NamedTuple):
    folder_name: str
    typed: str | None  # For --game, as typed, since an id's version can imply a sticky setting.


class Plan:
    """Every game and seed, each checked against the config and against what its folder already holds."""

    def __init__(self, request: Request):
        jax.config.update("jax_platforms", "cpu")  # Checking a config must not hold a GPU.
        self._request = request
        self.root = run_folder(request.root).root
        self._data_root = full_path(request.replay_root) if request.replay_root else None
        if request.subset and not self._data_root:
            raise UserError("--subset applies to offline runs. Add --replay_root, or drop it.")
        seeds, games = parse_seeds(request.seeds), self._games()
        if len(seeds) * len(games) > MAX_JOBS:
            raise UserError(f"That is more than the limit of {MAX_JOBS:,} jobs. Launch fewer at a time.")
        self._configs = {game: self._config(game) for game in games}
        self._environment = functools.cache(self._build_environment)
        first = games[0]
        self.config = self._configs[first]
        data = self._data(first, seeds[0])
        with self.config.activated():
            self._trainer = build_trainer(self.config, [data] if data else None)
            self._trainer.close()
            self._weight_shapes = self._trainer.policy.weight_shapes()
        self.cpu_note = self._trainer.policy.compute.note
        self.jobs = [self._job(game, seed) for game in games for seed in seeds]

    def _games(self) -> list[_Game]:
        text = self._request.games
        if text is None and self._data_root:
            names = [
                path.name
                for path in subfolders(self._data_root)
                if runs_under(path, 1) and not RunFolder(path).manifest.exists()
            ]
            if not names:
                raise UserError(
                    f"{self._data_root} holds no runs at GAME/SEED. Name the --root of an online launch."
                )
            return [_Game(name, None) for name in names]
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
            offline=self._data_root is not None,
            agent_name=request.agent_name,
            overrides=shorthands(
                game=game.typed, sticky_actions=request.sticky_actions, subset=request.subset
            ),
        )

    def _data(self, game: _Game, seed: int) -> Path | None:
        path = self._data_root and self._data_root / game.folder_name / str(seed)
        if path and not path.exists():
            raise UserError(
                f"{path} does not exist, and seed {seed} would learn from it. "
                "Name the datasets that you have with --games and --seeds."
            )
        return path

    def _build_environment(self, game: _Game) -> EnvironmentSpec:
        return online_environment(self._configs[game])

    def _job(self, game: _Game, seed: int) -> Job:
        name, config, data = f"{game.folder_name}/{seed}", self._configs[game], self._data(game, seed)
        folder = run_folder(self.root / name)
        spec = offline_environment(config, read_runs(data)[0][1].environment)[0] if data else None
        found: Manifest | None = None
        if folder.manifest.exists() or folder.replay_logs.exists():
            settings = {**config.bindings, "Runner.seed": str(seed)}
            wanted = dataclasses.replace(
                self._trainer.manifest, environment=spec or self._environment(game), settings=settings
            )
            found = existing_run(folder, wanted)
        if data and found and found.source:
            pin_runs(read_runs(data), found.source["runs"], folder)
        done = found.iterations if found else 0
        reported = any(record["iteration"] == done - 1 for record in read_metrics(folder))
        cores = (
            found.shards[-1].platform.get("cores")
            if found and found.shards
            else read_record(folder).get("cores")
        )
        return Job(
            name=name,
            folder=folder,
            command=self._command(folder, game, seed, data),
            iterations=config.runner.num_iterations,
            training_steps=config.runner.training_steps,
            finished=done >= config.runner.num_iterations and reported,
            cores=cores if done and sys.platform == "linux" else None,  # Only Linux pins jobs.
        )

    def _command(self, folder: RunFolder, game: _Game, seed: int, data: Path | None) -> tuple[str, ...]:
        request = self._request
        values: Sequence[tuple[str, object]] = [
            ("base_dir", folder.root),
            ("replay_dir", data),
            *(("gin_files", path) for path in request.gin_files),
            *(("gin_bindings", binding) for binding in request.gin_bindings),
            ("agent_name", request.agent_name),
            ("subset", request.subset),
            ("game", game.typed),
            ("seed", seed),
        ]
        sticky = (
            []
            if request.sticky_actions is None
            else [f"--{'' if request.sticky_actions else 'no'}sticky_actions"]
        )
        module = f"batch_rl.{'fixed_replay' if data else 'baselines'}.train"
        return (
            sys.executable,
            "-m",
            module,
            *(f"--{key}={value}" for key, value in values if value is not None),
            *sticky,
        )

    def needs(self) -> tuple[list[float], int]:
        """The range of bytes, and the files, of all the runs when finished. Plays each game briefly."""
        offline = self._data_root is not None
        weight_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._weight_shapes))
        ranges = [
            disk_range(
                config, 0 if offline else random_play(self._environment(game)).bytes_per_step, weight_bytes
            )
            for game, config in self._configs.items()
        ]
        seeds = len(self.jobs) // len(self._configs)
        files = len(self.jobs) * count_files(self.config, offline=offline)
        return [seeds * sum(ends) for ends in zip(*ranges, strict=True)], files
