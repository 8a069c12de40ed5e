"""Turns each combination of a launch's sweep into a checked job for each game and seed. Nothing is written here."""

from pathlib import Path

import jax

from batch_rl.config.load import load_config, shorthands
from batch_rl.config.settings import Config
from batch_rl.config.text import gin_text
from batch_rl.console.progress import progress
from batch_rl.envs.games import GAMES, parse_game
from batch_rl.errors import UserError
from batch_rl.jobs._data import refuse_unfinished
from batch_rl.jobs._draft import Draft, Game, Shared
from batch_rl.jobs._frozen import FrozenFiles
from batch_rl.jobs._sweep import Combination, combinations
from batch_rl.jobs.cost import disk_range
from batch_rl.jobs.request import MAX_JOBS, Request, parse_games, parse_seeds
from batch_rl.storage.discovery import full_path, refuse_hiding, runs_under, subfolders
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import EnvironmentSpec, read_manifest
from batch_rl.training.run import build_trainer
from batch_rl.training.trainer import RunPaths, Trainer


class Plan:
    """The jobs of one of `count` combinations. If `like` is given, its agent stands in for this one's."""

    def __init__(self, combination: Combination, count: int, shared: Shared, like: "Plan | None"):
        self.label, request = combination.label, combination.request
        if request.subset and not request.replay_root:
            raise UserError("--subset applies to offline runs. Add --replay_root, or drop it.")
        if request.replay_root:
            refuse_hiding(request.replay_root, full_path(request.root))
        seeds, games = parse_seeds(request.seeds), _games(request)
        if len(seeds) * len(games) * count > MAX_JOBS:
            raise UserError(f"That is more than the limit of {MAX_JOBS:,} jobs. Launch fewer at a time.")
        configs = {game: _load(request, game.typed) for game in games}
        self.drafts = [Draft(request, game, seed, configs[game], shared) for game in games for seed in seeds]
        first = self.drafts[0]
        self.config = config = first.config
        refuse_unfinished([run for draft in self.drafts for run in draft.whole_runs], config.data.subset)
        with config.activated():
            # It is built only to check the agent. Its config knows which bindings the agent reads.
            self.trainer: Trainer = like.trainer if like else _build_trainer(first)
            self._weights = jax.tree.leaves(self.trainer.policy.weight_shapes())
            self.jobs = [draft.job(self.label, self.trainer.manifest) for draft in self.drafts]
        self.config_notes = config.notes if like else self.trainer.config.notes
        self.notes = list(self.trainer.notes) if request.init_root else []
        if request.offline and not first.begun:
            subset = first.describe_subset()
            self.notes.append(
                f"In {request.replay_root}, {first.place} learns from {subset}. Each job's log.txt has its own."
            )

    @property
    def experiment(self) -> tuple[str, Path | None]:
        """The config without the bindings that have no effect, and the first job's data."""
        bindings, unread = self.config.bindings, self.trainer.config.unread
        text = gin_text(self.config.imports, {key: bindings[key] for key in bindings if key not in unread})
        return text, self.drafts[0].data

    def disk_range(self, draft: Draft) -> list[float]:
        """Estimates the least and the most bytes of one of its runs, by playing its game briefly."""
        frames = 0 if draft.request.offline else draft.shared.bytes_per_step(draft.environment)
        return disk_range(
            draft.config, frames, sum(leaf.size * leaf.dtype.itemsize for leaf in self._weights)
        )


def make_plans(request: Request, frozen: FrozenFiles) -> list[Plan]:
    """Returns a plan for each combination of the sweep, or one plan if there is no sweep."""
    jax.config.update("jax_platforms", "cpu")  # Checking a config must not hold a GPU.
    sweep, shared = combinations(request), Shared(frozen)
    plans: dict[str, Plan] = {}
    for one in sorted(sweep, key=lambda one: one.stand_in != one.label):  # The stand-ins come first.
        progress(len(plans) / len(sweep), f"Checking {one.label or 'the jobs'}")
        try:
            plans[one.label] = Plan(one, len(sweep), shared, plans.get(one.stand_in))
        except UserError as error:
            raise UserError(f"In the sweep's {one.label}: {error}") if one.label else error from None
    return [plans[one.label] for one in sweep]


def _build_trainer(draft: Draft) -> Trainer:
    trainer = build_trainer(
        draft.config, RunPaths(draft.folder, [draft.data] if draft.data else (), draft.first_policy)
    )
    trainer.close()
    return trainer


def _games(request: Request) -> list[Game]:
    """Returns the games of --games, or else those of the earlier launch that it builds on, or else the config's."""
    if data := request.one_dataset:
        spec = read_manifest(data).environment
        if {parse_game(typed).name for typed in parse_games(request.games or "all") or ()} - {spec.game}:
            raise UserError(f"{request.replay_root} is data of {spec.game} alone. Drop --games.")
        return [_game(spec.game, _is_told(request, spec))]
    if request.games is not None:
        typed = parse_games(request.games) or GAMES
        return list({(name := parse_game(game).name): Game(name, game) for game in typed}.values())
    if not (earlier := request.replay_root or request.init_root):
        environment = _load(request, None).environment
        return [_game(environment.game_name or str(environment.gym_id), is_told=False)]
    root = full_path(earlier)
    folders = [
        path for path in subfolders(root) if runs_under(path, 1) and not RunFolder(path).manifest.exists()
    ]
    if not folders:
        raise UserError(f"{root} holds no runs at GAME/SEED. Name the --root of an earlier launch.")
    is_told = _is_told(request, read_manifest(runs_under(folders[0], 1)[0]).environment)
    return [_game(folder.name, is_told) for folder in folders]


def _game(name: str, is_told: bool) -> Game:
    return Game(name.replace("/", "_"), name if is_told else None)  # A Gymnasium id may hold a slash.


def _is_told(request: Request, spec: EnvironmentSpec) -> bool:
    """An offline run takes its game from the data. An online one is told it, if that is an Atari game."""
    return not request.offline and spec.kind == "atari"


def _load(request: Request, game: str | None) -> Config:
    seed = parse_seeds(request.seeds)[0]
    return load_config(
        request.gin_files,
        request.gin_bindings,
        offline=request.offline,
        agent_name=request.agent_name,
        overrides=shorthands(
            game=game, seed=seed, sticky_actions=request.sticky_actions, subset=request.subset
        ),
        trust=request.trust,
    )
