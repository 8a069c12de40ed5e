"""Turns a run in the 2019 layout into a run folder."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from batch_rl.dataset._discovery import PathLike, named_folder
from batch_rl.dataset._episode import EpisodeLog
from batch_rl.dataset._files import Array, damaged, parsing
from batch_rl.dataset._layout import RunFolder
from batch_rl.dataset._manifest import EnvironmentSpec, Manifest, parse_spec, write_manifest
from batch_rl.dataset._shard_writer import frames_header, stream_shard
from batch_rl.envs._atari import atari_environment
from batch_rl.envs._games import parse_game
from batch_rl.envs._make_env import with_sticky_actions
from batch_rl.errors import UserError
from batch_rl.interop._old_shards import Files, OldShard, find_old_shards, scan_shard
from batch_rl.interop._staging import staged_folder

ENVIRONMENT_FILE = "environment.json"  # Written beside our own exports, whose settings may not be 2019's.
_MISSING = (
    "raw_reward",
    "action_probability",
    "stuck_frames",
    "final_frame",
    "episode_truncated",
    "start_state",
)

OnProgress = Callable[[float, str], None]


@dataclass
class ImportReport:
    manifest: Manifest
    mended_rows: int = 0
    stale_rows: int = 0
    padding_rows: int = 0
    partial_rows: int = 0  # Of episodes whose start or end is not in the source.
    joined_episodes: int = 0
    gaps: list[int] = dataclasses.field(default_factory=list)  # The shard after each.


def import_run(
    source: PathLike,
    destination: PathLike,
    game: str | None,
    sticky_actions: bool | None,
    on_progress: OnProgress,
) -> ImportReport:
    root = named_folder(source)
    if RunFolder(root).manifest.exists():
        raise UserError(f"{root} is already a run folder, and needs no import.")
    shards = find_old_shards(root)
    # The path is GAME, GAME/RUN, or d4rl-atari's GAME/RUN/K.
    numbered = list(itertools.takewhile(lambda path: path.name.isdecimal(), (root, *root.parents)))
    path_game = _game_of(numbered[-1].parent if numbered else root)
    spec = _exported_environment(root, shards, game) or _2019_environment(root, game, path_game)
    spec = with_sticky_actions(spec, sticky_actions)
    seed = int(numbered[-1].name) if numbered and path_game else None
    report = ImportReport(Manifest(environment=spec, agent="imported", seed=seed, missing=_MISSING))
    with staged_folder(destination, [root]) as staging:
        folder = RunFolder(staging)
        joiner = _Joiner(spec, report)
        previous = None
        for position, (number, files) in enumerate(shards.items()):

            def show(share: float, done: float = position, name: int = number) -> None:
                on_progress((done + share / 2) / len(shards), f"shard {name}")

            previous = previous if previous and previous.number == number - 1 else None
            shard = scan_shard(number, files, spec, previous, show)
            report.mended_rows += shard.lead_frame is not None
            report.stale_rows += shard.capacity - len(shard.action)
            joiner.write(folder, shard, lambda share, show=show: show(1 + share))  # type: ignore[misc]
            previous = shard
        joiner.drop_unfinished()
        if not report.manifest.shards:
            raise UserError(f"{root} holds no whole episode. Copy the neighbouring shards too.")
        write_manifest(folder, report.manifest)
        folder.staging.rmdir()
    return report


def _game_of(path: Path) -> str | None:
    try:
        return parse_game(path.name).name
    except UserError:
        return None


def _exported_environment(root: Path, shards: dict[int, Files], game: str | None) -> EnvironmentSpec | None:
    path = next((p for p in (root / ENVIRONMENT_FILE, root.parent / ENVIRONMENT_FILE) if p.is_file()), None)
    if path is None:
        return None
    with parsing(path):
        spec = parse_spec(dict(json.loads(path.read_bytes())))
    if game and parse_game(game).name != spec.game:
        raise UserError(f"--game is {game}, but {path} says {spec.game}. Drop the flag.")
    for files in shards.values():  # Without its count, a shard would be taken to have 2019's misplaced row.
        if not files["add_count"].is_file():
            raise damaged(files["add_count"], FileNotFoundError())
    return spec


def _2019_environment(root: Path, game: str | None, path_game: str | None) -> EnvironmentSpec:
    if not (typed := game or path_game):
        raise UserError(f"{root} is not named like GAME/RUN. Pass the game, such as --game=Breakout.")
    name, implied_sticky = parse_game(typed)
    if path_game not in (None, name):
        raise UserError(
            f"--game is {name}, but the path says {path_game}. Drop the flag, or rename the folder."
        )
    # Half of the 2019 ROMs differ from today's, and the data does not say which it used.
    return dataclasses.replace(
        atari_environment(name, sticky_actions=implied_sticky is not False), rom_md5=None
    )


class _Joiner:
    """Cuts the stream of rows into episodes. Each goes to the shard in which it ends."""

    def __init__(self, spec: EnvironmentSpec, report: ImportReport):
        self._spec, self._report = spec, report
        self._padding = spec.stack_size - 1
        self._next_row = 0  # Of the stream: where a shard must start to continue the last.
        self._aligned = True  # Whether the start of the current episode has been seen.
        self._seen = 0  # Its rows so far, padding included.
        self._episode: EpisodeLog | None = None
        self._waiting = (0, 0.0)  # The action and reward of the last row, whose next frame is yet to come.

    def drop_unfinished(self) -> None:
        self._report.partial_rows += self._seen
        self._seen, self._episode = 0, None

    def write(self, folder: RunFolder, shard: OldShard, on_rows: Callable[[float], None]) -> None:
        report = self._report
        if shard.first_row != self._next_row:
            self.drop_unfinished()
            self._aligned = False
            report.gaps.append(shard.number)
        self._next_row = shard.first_row + len(shard.action)
        ends = np.flatnonzero(shard.terminal) + 1
        start = -self._seen if self._aligned else int(ends[0]) if len(ends) else 0
        episodes = self._episodes(shard, on_rows)
        if len(ends) and ends[-1] > start:
            report.joined_episodes += start < 0
            header = frames_header(self._spec, int(ends[-1] - start))
            info = stream_shard(folder, shard.number, shard.first_row + start, header, episodes, {})
            report.manifest = report.manifest.with_shard(info)
        else:
            list(episodes)

    def _episodes(self, shard: OldShard, on_rows: Callable[[float], None]) -> Iterator[EpisodeLog]:
        columns = (shard.action, shard.reward, shard.terminal, shard.blank)
        rows = zip(itertools.count(), shard.frames(self._spec), *(column.tolist() for column in columns))
        for row, frame, action, reward, terminal, blank in rows:
            if row % 4096 == 0:
                on_rows(row / len(shard.action))
            self._seen += 1
            if not self._aligned:
                if terminal:
                    self.drop_unfinished()
                    self._aligned = True
            elif self._seen <= self._padding:
                if terminal or not blank:
                    raise _not_2019(shard, row, "should be an episode's blank padding")
            elif not 0 <= action < self._spec.num_actions:
                raise _not_2019(
                    shard, row, f"has the action {action}, which {self._spec.game} lacks (check --game)"
                )
            elif not abs(reward) <= (1 if self._spec.clip_rewards else np.finfo(np.float32).max):
                raise _not_2019(shard, row, f"has the reward {reward}, which is not clipped to [-1, 1]")
            elif episode := self._add(frame, action, reward, terminal):
                yield episode

    def _add(self, frame: Array, action: int, reward: float, terminal: bool) -> EpisodeLog | None:
        """Returns the episode, if this row ends it."""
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


def _not_2019(shard: OldShard, row: int, problem: str) -> UserError:
    row = (row - (shard.lead_frame is not None)) % shard.capacity
    return UserError(
        f"Row {row:,} of shard {shard.number} in {shard.frames_path.parent} {problem}. Nothing was imported."
    )
