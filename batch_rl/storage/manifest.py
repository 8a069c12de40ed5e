"""The manifest: a run's settings and the list of what it has finished."""

import dataclasses
import functools
import itertools
import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Meta

from batch_rl.storage.files import atomic_write, parsing
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.migrations import FORMAT, check_version, upgrade_manifest
from batch_rl.storage.provenance import (
    UNKNOWN_PLATFORM,
    DataRun,
    FixedData,
    Iterations,
    Parent,
    Platform,
    PlatformChange,
    Player,
)
from batch_rl.storage.records import from_fields, parse_json, read_json_bytes, to_fields

NUM_ALE_ACTIONS = 18
_MAX_FRAME_BYTES = 64 * 2**20

# Readers loop over these numbers, or allocate by them. So a manifest with one past its limit is refused.
_Count = Annotated[int, Meta(ge=1, le=10**9)]
_Row = Annotated[int, Meta(ge=0, le=10**11)]
_StackSize = Annotated[int, Meta(ge=1, le=10_000)]

Role = TypeVar("Role", bound=Parent)


@dataclass(frozen=True, kw_only=True)
class EnvironmentSpec:
    """Describes an environment: all that is needed to read a dataset's frames and to build the environment again.

    Get one from `atari_environment`, `custom_environment` or `Dataset.environment`, and pass it to `make_env` or
    `DatasetWriter`.

    Example:
        spec = batch_rl.open_dataset("data/Pong").environment
        print(spec.game, spec.observation_shape, spec.stack_size)  # Pong (84, 84) 4
    """

    game: str
    kind: str  # "atari", "gym", or "custom" for one that batch_rl cannot build.
    observation_shape: tuple[_Count, ...]  # The shape of one frame, before stacking.
    observation_dtype: str
    stack_size: _StackSize  # The number of consecutive frames in a state.
    action_names: tuple[str, ...]
    action_ids: tuple[int, ...]  # What the environment receives for each action index.
    clip_rewards: bool  # Whether agents learn from rewards that are clipped to [-1, 1].
    max_episode_steps: int | None = None  # The time limit, in steps.
    sticky_probability: float = 0.0  # The chance that a game frame repeats the last executed action.
    frame_skip: int = 1  # The number of game frames in a step, or 0 if that is not known.
    rom_md5: str | None = None
    mode: int | None = None  # ALE's number for the game's variation. None is the default, as below.
    difficulty: int | None = None
    noop_max: int = 0  # Each episode begins with 0 to this many frames of no action.

    @property
    def num_actions(self) -> int:
        return len(self.action_names)

    @functools.cached_property
    def _frame_bytes(self) -> int:
        return math.prod(self.observation_shape) * np.dtype(self.observation_dtype).itemsize


def spec_options(spec: EnvironmentSpec) -> dict[str, float]:
    """Returns the game's mode, difficulty and no-op starts, where they are not the default."""
    values = {"mode": spec.mode, "difficulty": spec.difficulty, "noop_max": spec.noop_max or None}
    return {name: value for name, value in values.items() if value is not None}


def is_in_colour(spec: EnvironmentSpec) -> bool:
    """Returns whether `spec` is an Atari game whose frames are (height, width, 3)."""
    return spec.kind == "atari" and len(spec.observation_shape) == 3


def parse_spec(fields: object) -> EnvironmentSpec:
    """Builds a spec from its fields as JSON has them. Raises ValueError if one is wrong, or past its limit."""
    spec = from_fields(fields, EnvironmentSpec)
    check_spec(spec)
    return spec


def check_spec(spec: EnvironmentSpec) -> None:
    if spec._frame_bytes > _MAX_FRAME_BYTES:
        raise ValueError(f"a frame is larger than the limit of {_MAX_FRAME_BYTES >> 20} MB")


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Returns one "name: old, not new" phrase for each entry that differs."""
    return [
        f"{key}: {old.get(key, 'unset')}, not {new.get(key, 'unset')}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


@dataclass(frozen=True, kw_only=True)
class ShardInfo:
    """The manifest's entry for one shard."""

    index: Iterations
    first_row: _Row  # The row at which this shard would begin if the run's shards were joined end to end.
    rows: _Count
    steps: _Count
    episodes: _Count
    mean_return: float
    checksums: dict[str, int]


class Stretch(NamedTuple):
    """Consecutive iterations that ran on the same platform."""

    iterations: range
    platform: Platform


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of a run's manifest.json. docs/format.md describes each field."""

    environment: EnvironmentSpec
    agent: str
    seed: int | None = None
    num_envs: int = 1
    offline: bool = False  # An offline run learns from its fixed data alone, and has no shards.
    protocol: str | None = None  # Whether the data follows the 2019 protocol, and if not, how it differs.
    missing: tuple[str, ...] = ()  # Sidecar fields that hold placeholders.
    settings: dict[str, str] = field(default_factory=dict)  # The effective gin bindings.
    parents: tuple[Parent, ...] = ()
    fixed_data: FixedData | None = None
    python_policy: dict[str, str] | None = None  # What `batch_rl.collect` knows its policy by.
    planned_iterations: Iterations | None = None
    iterations: Iterations = 0  # How many iterations have finished.
    cut_short: int = 0  # This many of a fixed policy's first shards ended with episodes under way.
    platforms: tuple[PlatformChange, ...] = ()
    shards: tuple[ShardInfo, ...] = ()

    @property
    def num_steps(self) -> int:
        return sum(shard.steps for shard in self.shards)

    @property
    def num_rows(self) -> int:
        return self.shards[-1].first_row + self.shards[-1].rows if self.shards else 0

    @property
    def data_runs(self) -> list[DataRun]:
        """The runs that its fixed data comes from."""
        return [parent for parent in self.parents if isinstance(parent, DataRun)]

    @property
    def data_checksums(self) -> tuple[int, ...]:
        return tuple(run.checksum for run in self.data_runs)

    @property
    def has_fixed_policy(self) -> bool:
        """Whether no agent learned while it was played: its policy was a saved, a random or a Python one."""
        return (
            self.parent(Player) is not None
            or self.python_policy is not None
            or self.settings.get("Runner.behaviour_policy", "None") != "None"
            or self.settings.get("Agent.network") == "None"
        )

    def parent(self, role: type[Role]) -> Role | None:
        """Returns its parent in a role, as in `manifest.parent(FirstWeights)`, or None if it has none."""
        return next((parent for parent in self.parents if isinstance(parent, role)), None)

    def platform_of(self, iteration: int) -> Platform:
        earlier = (c.platform for c in reversed(self.platforms) if c.first_iteration <= iteration)
        return next(earlier, UNKNOWN_PLATFORM)

    @property
    def last_platform(self) -> Platform:
        return self.platform_of(self.iterations - 1)

    def stretches(self) -> list[Stretch]:
        """Splits the finished iterations into stretches, with a new one wherever the platform changed."""
        first = self.shards[0].index if self.shards else 0
        later = [change.first_iteration for change in self.platforms if change.first_iteration > first]
        spans = itertools.pairwise([first, *later, self.iterations])
        return [Stretch(range(start, stop), self.platform_of(start)) for start, stop in spans if start < stop]

    def with_iteration(self, platform: Platform, shard: ShardInfo | None = None) -> "Manifest":
        """Returns the manifest with one more finished iteration. That of an offline run has no shard."""
        iteration = shard.index if shard else self.iterations
        change = [PlatformChange(iteration, platform)] if platform != self.last_platform else []
        return dataclasses.replace(
            self,
            iterations=iteration + 1,
            platforms=(*self.platforms, *change),
            shards=(*self.shards, shard) if shard else self.shards,
        )

    def with_progress_of(self, other: "Manifest") -> "Manifest":
        """Returns this manifest's settings and parents, with the iterations that `other` has finished."""
        return dataclasses.replace(
            self,
            iterations=other.iterations,
            cut_short=other.cut_short,
            platforms=other.platforms,
            shards=other.shards,
        )

    def until(self, iterations: int) -> "Manifest":
        """Returns this manifest as it was when that many iterations had finished."""
        return dataclasses.replace(
            self,
            iterations=iterations,
            cut_short=min(self.cut_short, iterations),
            platforms=tuple(change for change in self.platforms if change.first_iteration < iterations),
            shards=tuple(shard for shard in self.shards if shard.index < iterations),
        )

    def checksum_of_shards(self, count: int) -> int:
        """Identifies the run's first shards by their content."""
        return json_checksum([shard.checksums for shard in self.shards[:count]])


Run = tuple[RunFolder, Manifest]


def json_checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def manifest_text(manifest: Manifest) -> str:
    fields = {"format_version": FORMAT, **to_fields(manifest)}
    return json.dumps({**fields, "checksum": json_checksum(fields)}, indent=1) + "\n"


def write_manifest(folder: RunFolder, manifest: Manifest, *, spare: bool = False) -> None:
    """Writes the manifest atomically. `spare` adds a second copy, from which `batch-rl repair` can restore it."""
    for path in (folder.manifest, folder.spare_manifest) if spare else (folder.manifest,):
        with atomic_write(folder, path) as file:
            file.write(manifest_text(manifest).encode())


def read_manifest(folder: RunFolder, *, spare: bool = False) -> Manifest:
    path = folder.spare_manifest if spare else folder.manifest
    with parsing(path):
        return parse_manifest(read_json_bytes(path), path)


def parse_manifest(text: str | bytes, path: Path) -> Manifest:
    """Parses a manifest and checks its version and checksum. Errors name `path` as the file that it came from."""
    with parsing(path):
        fields = dict(parse_json(text))
        check_version(fields["format_version"], path)
        if fields.pop("checksum") != json_checksum(fields):
            raise ValueError("its checksum does not match; a manifest must not be edited")
        manifest = from_fields(upgrade_manifest(fields), Manifest)
        check_spec(manifest.environment)
        return manifest
