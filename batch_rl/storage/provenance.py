"""Where a run came from: the other runs that it took something from, and the platforms that it ran on."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct

MAX_ITERATIONS = 1_000_000
Iterations = Annotated[int, Meta(ge=0, le=MAX_ITERATIONS)]


class _Parent(Struct, frozen=True, kw_only=True, tag_field="role"):
    """Another run that this one took something from.

    A parent is known by its `checksum`, since folders move. A `path` only says where it was last seen.
    """


class FirstWeights(_Parent, frozen=True, kw_only=True, tag="first_weights"):
    """The saved policy that the learner began from. Older offline runs recorded only its path."""

    path: str
    checksum: str | None = None
    iteration: int | None = None
    offline: bool | None = None  # Whether that policy was trained offline.


class Player(_Parent, frozen=True, kw_only=True, tag="player"):
    """The saved policy that played the whole run, and never changed."""

    checksum: str
    iteration: int | None = None


class DataRun(_Parent, frozen=True, kw_only=True, tag="data"):
    """A run whose first `shards` shards are part of the `FixedData`."""

    checksum: int
    path: str
    agent: str
    seed: int | None
    shards: int
    shard_returns: tuple[float, ...] = ()  # Each shard's mean return.


class Original(_Parent, frozen=True, kw_only=True, tag="original"):
    """The run whose episodes `batch-rl derive` played again, with the flags that it was given."""

    checksum: int  # Of its first shard, since it may still grow.
    subset: str
    seed: int
    ram: bool


Parent = FirstWeights | Player | DataRun | Original


@dataclass(frozen=True, kw_only=True)
class FixedData:
    """The logged steps that a run learns from, offline or mixed into its online batches.

    They are the `subset` of the run's `DataRun` parents. A manifest that `repair` rebuilt may know only the subset.
    """

    subset: str
    steps: int = 0
    episodes: int = 0
    mean_return: float | None = None
    several_games: bool = False
    played_game_return: float | None = None  # The mean return in the one game that the run plays.


@dataclass(frozen=True, kw_only=True)
class Platform:
    """The hardware, libraries and user's code on which an iteration's exact bytes depend. None is not known."""

    cpu: str | None = None
    cores: int | None = None
    device: str | None = None
    compute_path: str | None = None
    precision: str | None = None
    deterministic: bool | None = None
    versions: dict[str, str] = field(default_factory=dict)  # By library.
    code: dict[str, str] = field(default_factory=dict)  # A checksum of each of the user's own modules.

    def facts(self) -> dict[str, str | int]:
        """Returns all that is known as one flat table, in which a user's module is named as in "code:my_agent"."""
        machine = {name: value for name, value in vars(self).items() if isinstance(value, str | int)}
        return machine | self.versions | {f"code:{module}": value for module, value in self.code.items()}


UNKNOWN_PLATFORM = Platform()


@dataclass(frozen=True)
class PlatformChange:
    first_iteration: Iterations
    platform: Platform
