"""What a launch asks for, as the user typed it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from batch_rl.errors import UserError
from batch_rl.storage.discovery import named_folder
from batch_rl.storage.layout import RunFolder

MAX_JOBS = 10_000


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
    trust: bool = False
    sweep: Sequence[str] = ()
    sweep_after: int | None = None  # How many --gin_files were typed before a sweep of those. None is all.
    init_root: str | None = None
    online: bool = False
    wandb: bool | str = False
    mps: bool = False

    @property
    def offline(self) -> bool:
        return bool(self.replay_root) and not self.online

    @property
    def one_dataset(self) -> RunFolder | None:
        """The dataset of every job, if --replay_root names one instead of an earlier launch."""
        if self.replay_root and (data := RunFolder(named_folder(self.replay_root))).manifest.exists():
            return data
        return None


def parse_seeds(text: str) -> list[int]:
    """Reads a range such as 1-5, a list such as 0,3, or a mix of them."""
    seeds: list[int] = []
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise UserError(f"Cannot read --seeds={text}. Write it like 1-5, or 0,3,7.")
        if len(seeds) + len(span) > MAX_JOBS:
            raise UserError(f"--seeds={text} is more than the limit of {MAX_JOBS:,} jobs. Launch fewer.")
        seeds += span
    return list(dict.fromkeys(seeds))


def parse_games(text: str) -> list[str] | None:
    """Reads a list such as Breakout,Pong. Returns None for "all"."""
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise UserError("--games is empty. Write it like --games=Breakout,Pong, or --games=all.")
    return None if text.strip().lower() == "all" else names
