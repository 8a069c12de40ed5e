"""Turns one combination of a launch's sweep into a checked job for each game and seed. Nothing is written here."""

from collections.abc import Iterator
from typing import NamedTuple

import jax

from batch_rl.config.load import load_config, shorthands
from batch_rl.config.settings import Config
from batch_rl.config.text import gin_text
from batch_rl.envs.games import GAMES, parse_game
from batch_rl.errors import UserError
from batch_rl.jobs._data import refuse_unfinished
from batch_rl.jobs._draft import Draft, Findings, Game
from batch_rl.jobs._frozen import FrozenFiles
from batch_rl.jobs._job import Job
from batch_rl.jobs._sweep import Combination
from batch_rl.jobs.cost import Needs, count_files, disk_range
from batch_rl.jobs.request import MAX_JOBS, Request, parse_seeds
from batch_rl.storage.discovery import full_path, runs_under, subfolders
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest
from batch_rl.training.run import build_trainer
from batch_rl.training.trainer import RunPaths, Trainer


class Plan(NamedTuple):
    drafts: list[Draft]
    jobs: list[Job]  # One for each draft.
    trainer: Trainer  # Built only to check the agent. Its config knows which bindings the agent reads.
    weight_bytes: int
    notes: list[str]

    @property
    def config(self) -> Config:
        return self.drafts[0].config

    @property
    def effective_text(self) -> str:
        """The config without the bindings that have no effect."""
        read = {
            key: value for key, value in self.config.bindings.items() if key not in self.trainer.config.unread
        }
        return gin_text(self.config.imports, read)

    def needs(self) -> Iterator[Needs]:
        """Estimates what each run will take when finished, by playing its game briefly."""
        for draft in self.drafts:
            offline = draft.request.offline
            frames = 0 if offline else draft.findings.bytes_per_step(draft.environment)
            least, most = disk_range(draft.config, frames, self.weight_bytes)
            yield Needs(1, least, most, count_files(draft.config, offline=offline))


def make_plan(
    combination: Combination, findings: Findings, frozen: FrozenFiles, like: Plan | None, count: int
) -> Plan:
    """Plans one of `count` combinations. If `like` is given, its agent stands in for this one's, and none is built."""
    jax.config.update("jax_platforms", "cpu")  # Checking a config must not hold a GPU.
    request = combination.request
    if request.subset and not request.replay_root:
        raise UserError("--subset applies to offline runs. Add --replay_root, or drop it.")
    seeds, games = parse_seeds(request.seeds), _games(request)
    if len(seeds) * len(games) * count > MAX_JOBS:
        raise UserError(f"That is more than the limit of {MAX_JOBS:,} jobs. Launch fewer at a time.")
    configs = {game: _load(request, game.typed) for game in games}
    drafts = [Draft(request, game, seed, configs[game], findings) for game in games for seed in seeds]
    first, config = drafts[0], drafts[0].config
    refuse_unfinished([run for draft in drafts for run in draft.whole_runs], config.data.subset)
    with config.activated():
        trainer = like.trainer if like else _build_trainer(first)
        weights = jax.tree.leaves(trainer.policy.weight_shapes())
        jobs = [draft.job(combination.label, trainer.manifest, frozen) for draft in drafts]
    notes = [*(config if like else trainer.config).notes, *(trainer.notes if request.init_root else ())]
    if request.offline and not first.begun:
        notes.append(f"{first.place} learns from {first.describe_subset()}. Each job's log.txt has its own.")
    return Plan(drafts, jobs, trainer, sum(leaf.size * leaf.dtype.itemsize for leaf in weights), notes)


def _build_trainer(draft: Draft) -> Trainer:
    trainer = build_trainer(
        draft.config, RunPaths(draft.folder, [draft.data] if draft.data else (), draft.first_policy)
    )
    trainer.close()
    return trainer


def _games(request: Request) -> list[Game]:
    """Returns the games of --games, or else those of the earlier launch that it builds on, or else the config's."""
    if request.games is not None:
        names = [name.strip() for name in request.games.split(",") if name.strip()]
        if not names:
            raise UserError("--games is empty. Write it like --games=Breakout,Pong, or --games=all.")
        typed = GAMES if request.games.strip().lower() == "all" else names
        return list({(name := parse_game(game).name): Game(name, game) for game in typed}.values())
    if not (earlier := request.replay_root or request.init_root):
        environment = _load(request, None).environment
        return [Game(environment.game_name or str(environment.gym_id).replace("/", "_"), None)]
    root = full_path(earlier)
    folders = [
        path for path in subfolders(root) if runs_under(path, 1) and not RunFolder(path).manifest.exists()
    ]
    if not folders:
        raise UserError(f"{root} holds no runs at GAME/SEED. Name the --root of an earlier launch.")
    # An offline run takes its game from the data. An online one is told it, if that is an Atari game.
    is_told = not request.offline and read_manifest(runs_under(folders[0], 1)[0]).environment.kind == "atari"
    return [Game(folder.name, folder.name if is_told else None) for folder in folders]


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
