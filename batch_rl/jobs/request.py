"""What a launch asks for, as the user typed it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Request:
    """Each field is the flag of `batch-rl launch` that has its name."""

    root: str
    games: str | None
    seeds: str
    gin_files: Sequence[str]
    gin_bindings: Sequence[str]
    agent_name: str | None
    sticky_actions: bool | None
    replay_root: str | None
    subset: str | None
    max_parallel: int | None
    max_retries: int
