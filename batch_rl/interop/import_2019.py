"""Turns a run in the 2019 layout into a run folder."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from batch_rl.console.progress import progress, tracked
from batch_rl.console.wording import on_or_off
from batch_rl.envs.atari import atari_environment
from batch_rl.envs.games import parse_game
from batch_rl.errors import UserError
from batch_rl.interop._files_2019 import OTHER_DATA, Files, count_frames, find_shards, scan_shard
from batch_rl.interop._order_2019 import OrderedShard, put_in_order
from batch_rl.storage.appender import Appender
from batch_rl.storage.discovery import EXPORT_FILE, PathLike, named_folder
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.files import damaged, parsing
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import NUM_ALE_ACTIONS, EnvironmentSpec, Manifest, parse_spec
from batch_rl.storage.provenance import MAX_ITERATIONS
from batch_rl.storage.records import from_fields, parse_json, read_json_bytes, to_fields
from batch_rl.storage.staged_folder import staged_folder
from batch_rl.system.arrays import Array

_MISSING = (
    "raw_reward",
    "action_probability",
    "stuck_frames",
    "final_frame",
    "episode_truncated",
    "start_state",
)


@dataclasses.dataclass
class ImportReport:
    manifest: Manifest
    source: str  # What kind of shards were read.
    mended_rows: int = 0
    stale_rows: int = 0
    padding_rows: int = 0
    partial_rows: int = 0  # Of episodes whose start or end is not in the source.
    joined_episodes: int = 0
    gaps: list[int] = dataclasses.field(default_factory=list)  # The shard that follows each gap in the rows.


def import_run(
    source: PathLike, destination: PathLike, game: str | None, sticky_actions: bool | None
) -> ImportReport:
    root = named_folder(source)
    if RunFolder(root).manifest.exists():
        raise UserError(f"{root} is already a run folder, and needs no import.")
    shards = find_shards(root)
    if max(shards) >= MAX_ITERATIONS:
        raise UserError(f"{root} has a shard past the limit of {MAX_ITERATIONS:,}. Number its shards from 0.")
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
        kind, ordered = put_in_order(scans, exported=bool(exported))
        empty = Manifest(environment=spec, agent="imported", seed=seed, missing=_MISSING)
        folder, report = RunFolder(staging), ImportReport(empty, kind)
        joiner, appender = _Joiner(spec, report), Appender(folder, None, empty)
        for shard in tracked(ordered, "writing"):
            joiner.write(appender, shard)
        joiner.drop_unfinished()
        if not report.manifest.shards:
            raise UserError(f"{root} holds no whole episode. Copy the neighbouring shards too.")
        try:
            from_fields(to_fields(report.manifest), Manifest)
        except ValueError as error:
            raise UserError(f"The counts of rows in {root} are more than a run may have: {error}.") from None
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


class _Joiner:
    """Cuts the stream of rows into episodes. Each goes to the shard in which it ends."""

    def __init__(self, spec: EnvironmentSpec, report: ImportReport):
        self._spec, self._report = spec, report
        self._padding = spec.stack_size - 1
        self._next_row = 0  # The row of the stream after the last shard's.
        self._aligned = True  # Whether the start of the current episode has been seen.
        self._seen = 0  # Its rows so far, padding included.
        self._episode: EpisodeLog | None = None
        self._waiting = (0, 0.0)  # The action and reward of the last row, whose next frame is yet to come.

    def drop_unfinished(self) -> None:
        self._report.partial_rows += self._seen
        self._seen, self._episode = 0, None

    def write(self, appender: Appender, shard: OrderedShard) -> None:
        report, number = self._report, shard.scan.number
        if not shard.continues:
            self.drop_unfinished()
            self._aligned = shard.begins
            report.gaps += [number] if shard.first_row != self._next_row else []
        self._next_row = shard.end_row
        report.mended_rows += shard.leads
        report.stale_rows += shard.scan.rows - len(shard)
        ends = np.flatnonzero(shard.scan.terminal[shard.file_rows()]) + 1
        start = -self._seen if self._aligned else int(ends[0]) if len(ends) else 0
        episodes = self._episodes(shard)
        if len(ends) and ends[-1] > start:
            report.joined_episodes += start < 0
            rows, first_row = int(ends[-1] - start), shard.first_row + start
            report.manifest = appender.write(episodes, rows=rows, index=number, first_row=first_row)
            appender.manifest = report.manifest  # It is saved once, when all the shards are written.
        else:
            list(episodes)

    def _episodes(self, shard: OrderedShard) -> Iterator[EpisodeLog]:
        scan, order = shard.scan, shard.file_rows()
        columns = (scan.column("action"), scan.column("reward"), scan.terminal, scan.blank)
        rows = zip(shard.frames(self._spec), *(column[order].tolist() for column in columns), strict=True)
        for row, (frame, action, reward, terminal, blank) in enumerate(rows):
            if row % 4096 == 0:
                progress(row / len(order), f"writing shard {scan.number}")
            self._seen += 1
            if not self._aligned:
                if terminal:
                    self.drop_unfinished()
                    self._aligned = True
            elif self._seen <= self._padding:
                if terminal or not blank:
                    problem = (
                        f"should be an episode's blank padding. This import needs {self._padding} blank frames "
                        f"before each episode, as Dopamine writes them. {OTHER_DATA}"
                    )
                    raise _not_2019(shard, row, problem)
            elif not (0 <= action < self._spec.num_actions and action == int(action)):
                raise _not_2019(shard, row, _unknown_action(action, self._spec))
            elif not abs(reward) <= (1 if self._spec.clip_rewards else np.finfo(np.float32).max):
                problem = f"has the reward {reward}, which is not clipped to [-1, 1]. {OTHER_DATA}"
                raise _not_2019(shard, row, problem)
            elif episode := self._add(frame, int(action), reward, terminal):
                yield episode

    def _add(self, frame: Array, action: int, reward: float, terminal: bool) -> EpisodeLog | None:
        """Adds a row to the current episode. Returns the episode if this row ends it."""
        episode = self._episode
        if episode is None:
            self._episode = episode = EpisodeLog(self._spec, frame)
        else:
            episode.add_step(*self._waiting, frame)
        self._waiting = action, reward
        if not terminal:
            return None
        episode.add_step(action, reward, frame, ended=True)  # The final frame is lost: the last one repeats.
        self._report.padding_rows += self._padding
        self._seen, self._episode = 0, None
        return episode


def _unknown_action(action: float, spec: EnvironmentSpec) -> str:
    problem = f"has the action {action}, which {spec.game} lacks: its actions are 0-{spec.num_actions - 1}."
    if action in range(NUM_ALE_ACTIONS):
        return f"{problem} So these shards are of another game, or of the console's 18 actions. Check --game."
    return f"{problem} No Atari game has it. {OTHER_DATA}"


def _not_2019(shard: OrderedShard, row: int, problem: str) -> UserError:
    return UserError(
        f"Row {shard.file_rows()[row]:,} of shard {shard.scan.number} in {shard.scan.folder} {problem} "
        "Nothing was imported."
    )
