"""Checks the launcher's Slurm flags, and translates them into sbatch's options."""

import operator
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from batch_rl.errors import UserError
from batch_rl.jobs.resources import MEMORY_PER_RUN, cores_needed

# The sbatch options that the launcher sets itself, and that --sbatch may therefore not name.
_OURS = ("array", "signal", "output", "error", "open-mode", "time", "no-requeue")
# With these, the launcher would not learn the job's id, and so could submit its runs twice.
_HIDE_THE_ID = ("parsable", "quiet", "wait")
_UNLIMITED = 10**7  # Minutes, which is 19 years.


def parse_minutes(text: str) -> int:
    """Converts a time limit to minutes. It may be in any of sbatch's forms, or like 90m, 12h or 2d."""
    if text.lower() in ("unlimited", "infinite"):
        return _UNLIMITED
    seconds = 0
    if match := re.fullmatch(r"(\d{1,6})([mhd])", text):
        seconds = int(match[1]) * {"m": 60, "h": 3600, "d": 86400}[match[2]]
    elif match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d\d?){0,2})", text):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(map(operator.mul, parts, units))
    if not seconds:
        raise UserError(
            f"Cannot read --time={text}. Write it like 12:00:00, 2-00:00:00, 12h, 90 (minutes) or UNLIMITED."
        )
    return -(-seconds // 60)


@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    """Each field is the flag of `batch-rl launch` that has its name."""

    partition: str | None = None
    account: str | None = None
    time: str | None = None  # None: SBATCH_TIMELIMIT, or else a day.
    cpus: int | None = None  # Per array task.
    gpus: int = 0
    mem: str | None = None
    max_parallel: int | None = None  # The most array tasks that run at once.
    runs_per_gpu: int = 1
    setup: Sequence[str] = ()  # Lines for the job script, which the shell runs as they are.
    sbatch: Sequence[str] = ()  # "name=value" or "name".

    def __post_init__(self) -> None:
        self.for_sbatch(num_envs=1)  # Refuses a slip before any job is planned.

    @property
    def runs_per_task(self) -> int:
        return self.runs_per_gpu * max(1, self.gpus)

    @property
    def minutes(self) -> int:
        return parse_minutes(self.time or os.environ.get("SBATCH_TIMELIMIT") or "24:00:00")

    @property
    def warning_seconds(self) -> int:
        """How long before the time limit Slurm is to warn a task, so that it can stop its runs and requeue itself."""
        return min(90, 15 * self.minutes)

    def cpus_per_task(self, num_envs: int) -> int:
        return self.cpus or self.runs_per_task * max(2, cores_needed(num_envs, gpu=self.gpus > 0))

    def for_sbatch(self, num_envs: int) -> dict[str, str | int]:
        """Checks the flags, and returns sbatch's options by their long names. One that takes no value is True."""
        for text in (self.partition, self.account, *self.sbatch):
            if text and not text.isprintable():
                raise UserError(f"An sbatch option must be one line of text, not {text!r}.")
        if self.mem and not re.fullmatch(r"\d+[KMGT]?B?", self.mem, re.IGNORECASE):
            raise UserError(f"Cannot read --mem={self.mem}. Write it like 8G or 8000M.")
        extra = dict(map(_parse_option, self.sbatch))
        memory = f"{(2 if self.gpus else 1) * 2 * self.runs_per_task * MEMORY_PER_RUN >> 20}M"
        options: dict[str, str | int | None] = {
            "job-name": "batch_rl",
            "partition": self.partition,
            "account": self.account,
            "time": "UNLIMITED" if self.minutes == _UNLIMITED else self.minutes,
            "nodes": 1,
            "cpus-per-task": self.cpus_per_task(num_envs),
            "gres": f"gpu:{self.gpus}" if self.gpus else None,
            "mem": self.mem or (None if {"mem-per-cpu", "mem-per-gpu"} & set(extra) else memory),
            "signal": f"USR2@{self.warning_seconds}",
            "requeue": True,
            "open-mode": "append",
            **extra,
        }
        return {name: value for name, value in options.items() if value is not None}


def _parse_option(text: str) -> tuple[str, str | bool]:
    name, equals, value = text.removeprefix("--").partition("=")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise UserError(f"Cannot read --sbatch={text!r}. Write it like qos=long or exclusive.")
    if name in _OURS:
        raise UserError(f"The launcher sets sbatch's --{name} itself. Drop it from --sbatch.")
    if name in _HIDE_THE_ID:
        raise UserError(f"The launcher cannot follow a job that has --{name}. Drop it from --sbatch.")
    return name, value if equals else True
