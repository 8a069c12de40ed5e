"""Turns a run in the 2019 layout into a run folder."""

import dataclasses
import itertools
from pathlib import Path

from batch_rl.console.progress import tracked
from batch_rl.console.wording import on_or_off
from batch_rl.envs.atari import atari_environment
from batch_rl.envs.games import parse_game
from batch_rl.errors import UserError
from batch_rl.interop._files_2019 import Files, count_frames, find_shards, scan_shard
from batch_rl.interop._joiner import ImportReport, Joiner
from batch_rl.interop._order_2019 import put_in_order
from batch_rl.storage.appender import Appender
from batch_rl.storage.discovery import EXPORT_FILE, PathLike, named_folder
from batch_rl.storage.files import damaged, parsing
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, parse_spec
from batch_rl.storage.records import from_fields, parse_json, read_json_bytes, to_fields
from batch_rl.storage.staged_folder import staged_folder

_MISSING = (
    "raw_reward",
    "action_probability",
    "stuck_frames",
    "final_frame",
    "episode_truncated",
    "start_state",
)


def import_run(
    source: PathLike, destination: PathLike, game: str | None, sticky_actions: bool | None
) -> ImportReport:
    root = named_folder(source)
    if RunFolder(root).manifest.exists():
        raise UserError(f"{root} is already a run folder, and needs no import.")
    shards = find_shards(root)
    # The path is GAME, GAME/RUN, or d4rl-atari's GAME/RUN/K.
    top = root.parent if root.name == "checkpoints" else root
    numbered = list(itertools.takewhile(lambda path: path.name.isdecimal(), (top, *top.parents)))
    path_game = _game_of(numbered[-1].parent if numbered else top)
    exported = _exported_environment(root, shards, game, sticky_actions)
    if not exported:  # Before the game is asked for, which data of another kind does not have.
        count_frames(next(iter(shards.values()))["observation"], (84, 84), "uint8")
    spec = exported or _2019_environment(root, game, path_game, sticky_actions)
    seed = int(numbered[-1].name) if numbered and path_game else None

    with staged_folder(destination, [root]) as staging:
        # Each shard is read twice: to find out what the folder holds, and then to write it.
        scans = [scan_shard(number, files, spec) for number, files in tracked(shards.items(), "reading")]
        found = put_in_order(scans, exported=bool(exported))
        empty = Manifest(environment=spec, agent="imported", seed=seed, missing=_MISSING)
        folder, report = RunFolder(staging), ImportReport(empty, found.description)
        joiner, appender = Joiner(spec, report), Appender(folder, None, empty)
        for shard in tracked(found.shards, "writing"):
            joiner.write(appender, shard)
        joiner.drop_unfinished()
        if not report.manifest.shards:
            raise UserError(f"{root} holds no whole episode. Copy the neighbouring shards too.")
        try:
            from_fields(to_fields(report.manifest), Manifest)
        except ValueError as error:
            raise UserError(
                f"{root} would make a run that cannot be read: {error}. Number its shards from 0."
            ) from None
        appender.commit(report.manifest)
        folder.staging.rmdir()
    return report


def _game_of(path: Path) -> str | None:
    """Returns a folder's name if that is a game's. An id such as PongNoFrameskip-v4 also says how it was played."""
    try:
        parse_game(path.name)
    except UserError:
        return None
    return path.name


def _exported_environment(
    root: Path, shards: dict[int, Files], game: str | None, sticky_actions: bool | None
) -> EnvironmentSpec | None:
    path = next((p for p in (root / EXPORT_FILE, root.parent / EXPORT_FILE) if p.is_file()), None)
    if path is None:
        return None
    with parsing(path):
        spec = parse_spec(dict(parse_json(read_json_bytes(path))))
    if game and parse_game(game).name != spec.game:
        raise UserError(f"--game is {game}, but {path} says {spec.game}. Drop the flag.")
    if sticky_actions not in (None, spec.sticky_probability > 0):
        raise UserError(
            f"{path} says that sticky actions were {on_or_off(spec.sticky_probability)}. Drop the flag."
        )
    for files in shards.values():  # Without its count, a shard would be taken to have 2019's misplaced row.
        if not files["add_count"].is_file():
            raise damaged(files["add_count"], FileNotFoundError())
    return spec


def _2019_environment(
    root: Path, game: str | None, path_game: str | None, sticky_actions: bool | None
) -> EnvironmentSpec:
    if not (typed := game or path_game):
        raise UserError(f"{root} is not named like GAME/RUN. Pass the game, such as --game=Breakout.")
    name = parse_game(typed).name
    if path_game and (named := parse_game(path_game).name) != name:
        raise UserError(f"--game is {name}, but the path says {named}. Drop the flag, or rename the folder.")
    # Half of the 2019 ROMs differ from today's, and the data does not say which it used.
    return dataclasses.replace(atari_environment(typed, sticky_actions=sticky_actions), rom_md5=None)
