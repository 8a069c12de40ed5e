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
from typing import Any, NamedTuple

import numpy as np

from batch_rl.errors import UserError
from batch_rl.storage import limits
from batch_rl.storage.files import atomic_write, parsing
from batch_rl.storage.layout import RunFolder

NEWEST_FORMAT = 2
NUM_ALE_ACTIONS = 18
_NEWER_FIELDS = ("mode", "difficulty", "noop_max")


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
    observation_shape: tuple[int, ...]  # The shape of one frame, before stacking.
    observation_dtype: str
    stack_size: int  # The number of consecutive frames in a state.
    action_names: tuple[str, ...]
    action_ids: tuple[int, ...]  # What the environment receives for each action index.
    clip_rewards: bool  # Whether agents learn from rewards that are clipped to [-1, 1].
    max_episode_steps: int | None = None  # The time limit, in steps.
    sticky_probability: float = 0.0  # The chance that a game frame repeats the last executed action.
    frame_skip: int = 1  # The number of game frames in a step, or 0 if that is not known.
    rom_md5: str | None = None
    mode: int | None = (
        None  # ALE's number for the game's variation. None is the default, as for `difficulty`.
    )
    difficulty: int | None = None
    noop_max: int = 0  # Each episode begins with 0 to this many frames of no action.

    @property
    def num_actions(self) -> int:
        return len(self.action_names)

    @functools.cached_property
    def _frame_bytes(self) -> int:
        return math.prod(self.observation_shape) * np.dtype(self.observation_dtype).itemsize


def spec_options(spec: EnvironmentSpec) -> dict[str, Any]:
    """Returns the fields that format version 1 lacks, where they are not the default."""
    values = {name: getattr(spec, name) for name in _NEWER_FIELDS}
    return {name: value for name, value in values.items() if value != getattr(EnvironmentSpec, name)}


def spec_fields(spec: EnvironmentSpec) -> dict[str, Any]:
    """Returns a spec's fields as they are stored, which leaves out those of format version 2 that are not set."""
    older = {name: value for name, value in dataclasses.asdict(spec).items() if name not in _NEWER_FIELDS}
    return older | spec_options(spec)


def is_in_colour(spec: EnvironmentSpec) -> bool:
    """Returns whether `spec` is an Atari game whose frames are (height, width, 3)."""
    return spec.kind == "atari" and len(spec.observation_shape) == 3


def format_of(spec: EnvironmentSpec) -> int:
    """Returns the oldest format version that can describe this environment. Files are written in that version."""
    return 2 if spec_options(spec) or is_in_colour(spec) else 1


def parse_spec(fields: Mapping[str, Any]) -> EnvironmentSpec:
    """Builds a spec from the result of `spec_fields`, also after JSON has turned its tuples into lists."""
    values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
    spec = EnvironmentSpec(**values)
    limits.check_count("stack_size", spec.stack_size, limits.MAX_STACK, least=1)
    for size in spec.observation_shape:
        limits.check_count("frame's side", size, limits.MAX_FRAME_BYTES, least=1)
    limits.check_count("frame's size in bytes", spec._frame_bytes, limits.MAX_FRAME_BYTES, least=1)
    return spec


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

    index: int
    first_row: int  # The row at which this shard would begin if the run's shards were joined end to end.
    rows: int
    steps: int
    episodes: int
    mean_return: float
    checksums: dict[str, int]
    platform: dict[str, Any]  # The device, compute path, versions and user's code: what the bytes depend on.


class Stretch(NamedTuple):
    """Consecutive iterations that ran on the same `ShardInfo.platform`, which is empty if it is not known."""

    first: int
    last: int
    platform: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of a run's manifest.json.

    Readers of format version 1 refuse unknown fields, so anything new must go inside `source` or a shard's
    `platform`.
    """

    environment: EnvironmentSpec
    agent: str
    seed: int | None = None
    num_envs: int = 1
    missing: tuple[str, ...] = ()  # Sidecar fields that hold placeholders.
    settings: dict[str, str] = field(default_factory=dict)  # The effective gin bindings.
    planned_iterations: int | None = None
    iterations: int = 0  # How many iterations have finished.
    shards: tuple[ShardInfo, ...] = ()
    source: dict[str, Any] | None = None  # In an offline run, the data that it learns from.

    @property
    def num_steps(self) -> int:
        return sum(shard.steps for shard in self.shards)

    @property
    def num_rows(self) -> int:
        return self.shards[-1].first_row + self.shards[-1].rows if self.shards else 0

    @property
    def parents(self) -> dict[str, Any]:
        """What an online run took from other runs: the `weights` that it began from, and the `data` in its batches."""
        return next((s.platform["parents"] for s in reversed(self.shards) if "parents" in s.platform), {})

    @property
    def fixed_data(self) -> dict[str, Any] | None:
        """The record of the logged data that the run learns from, offline or mixed into online batches, or None."""
        return self.source or self.parents.get("data")

    def with_shard(self, shard: ShardInfo) -> "Manifest":
        return dataclasses.replace(self, shards=(*self.shards, shard), iterations=shard.index + 1)

    def with_offline_iteration(self, platform: dict[str, Any]) -> "Manifest":
        """Returns the manifest with one more finished iteration of an offline run.

        An offline run has no shards to record its platform in, so each change of platform is listed in `source`.
        """
        assert self.source
        changes = self.source.get("platforms", [])
        if not changes or changes[-1]["platform"] != platform:
            changes = [*changes, {"first_iteration": self.iterations, "platform": platform}]
        source = {**self.source, "platforms": changes}
        return dataclasses.replace(self, source=source, iterations=self.iterations + 1)

    def until(self, iterations: int) -> "Manifest":
        """Returns this manifest as it was when that many iterations had finished."""
        shards, source = tuple(shard for shard in self.shards if shard.index < iterations), self.source
        if source and "platforms" in source:
            source = {
                **source,
                "platforms": [p for p in source["platforms"] if p["first_iteration"] < iterations],
            }
        return dataclasses.replace(self, iterations=iterations, shards=shards, source=source)

    def stretches(self) -> list[Stretch]:
        """Splits the finished iterations into stretches, with a new one wherever the platform changed."""
        starts = {shard.index: shard.platform for shard in self.shards}
        if self.source and self.iterations:
            starts = {
                0: {},
                **{p["first_iteration"]: p["platform"] for p in self.source.get("platforms", ())},
            }
        changes = [next(same) for _, same in itertools.groupby(starts.items(), lambda start: start[1])]
        ends = [*(first for first, _ in changes), self.iterations][1:]
        return [
            Stretch(first, end - 1, platform) for (first, platform), end in zip(changes, ends, strict=True)
        ]


Run = tuple[RunFolder, Manifest]


def _digest(fields: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def manifest_text(manifest: Manifest) -> str:
    spec = manifest.environment
    fields = {
        "format_version": format_of(spec),
        **dataclasses.asdict(manifest),
        "environment": spec_fields(spec),
    }
    return json.dumps({**fields, "checksum": _digest(fields)}, indent=1) + "\n"


def write_manifest(folder: RunFolder, manifest: Manifest, *, spare: bool = False) -> None:
    """Writes the manifest atomically. `spare` adds a second copy, from which `batch-rl repair` can restore it."""
    for path in (folder.manifest, folder.spare_manifest)[: 1 + spare]:
        with atomic_write(folder, path) as file:
            file.write(manifest_text(manifest).encode())


def read_manifest(folder: RunFolder, *, spare: bool = False) -> Manifest:
    path = folder.spare_manifest if spare else folder.manifest
    with parsing(path):
        return parse_manifest(limits.read_json_bytes(path), path)


def parse_manifest(text: str | bytes, path: Path) -> Manifest:
    """Parses a manifest and checks its version and checksum. Errors name `path` as the file that it came from."""
    with parsing(path):
        fields = dict(limits.parse_json(text))
        check_version(fields["format_version"], path)
        if fields.pop("checksum") != _digest(fields):
            raise ValueError("its checksum does not match; a manifest must not be edited")
        del fields["format_version"]
        fields["environment"] = parse_spec(fields["environment"])
        fields["missing"] = tuple(fields["missing"])
        fields["shards"] = tuple(ShardInfo(**shard) for shard in fields["shards"])
        manifest = Manifest(**fields)
        check_counts(manifest)
        return manifest


def check_counts(manifest: Manifest) -> None:
    """Raises ValueError if a number that readers loop over, or allocate by, is past its limit."""
    limits.check_count("number of iterations", manifest.iterations, limits.MAX_ITERATIONS)
    limits.check_count(
        "number of planned iterations", manifest.planned_iterations or 0, limits.MAX_ITERATIONS
    )
    for change in dict(manifest.source or {}).get("platforms", ()):
        limits.check_count("platform's first iteration", change["first_iteration"], limits.MAX_ITERATIONS)
    for shard in manifest.shards:
        limits.check_count("shard's index", shard.index, limits.MAX_ITERATIONS - 1)
        limits.check_count("shard's first row", shard.first_row, limits.MAX_RUN_ROWS)
        for name in ("rows", "steps", "episodes"):
            limits.check_count(
                f"shard's number of {name}", getattr(shard, name), limits.MAX_SHARD_ROWS, least=1
            )


def check_version(version: object, path: object) -> None:
    if version not in range(1, NEWEST_FORMAT + 1):
        raise UserError(
            f"{path} has format version {version}, and this batch_rl reads up to version {NEWEST_FORMAT}. "
            "Upgrade batch_rl."
        )
