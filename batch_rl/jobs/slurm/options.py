"""Checks the launcher's Slurm flags, and translates them into submitit's parameters."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batch_rl.errors import UserError
from batch_rl.jobs.resources import MEMORY_PER_RUN, cores_needed

# The sbatch options that the launcher sets itself, and that --sbatch may therefore not name.
_OURS = ("array", "signal", "output", "error", "open-mode", "time", "no-requeue")
UNLIMITED = 10**7  # Minutes, which is 19 years.
# These say which cluster to talk to. Every other SLURM_ variable describes the job that we were launched from.
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_INHERITED = (
    "SLURM_",
    "SLURMD_",
    "SRUN_",
    "SQUEUE_",
    "SUBMITIT_",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
)
_SBATCH_OURS = re.compile(r"array_inx|(no_)?requeue|output|error|open_mode|signal|timelimit|wait|mem_per_\w+")


def clean_environment(parameters: Mapping[str, Any] | None = None) -> dict[str, str]:
    """Returns the environment for Slurm's commands, less what would leak into the jobs or override `parameters`.

    An SBATCH_ variable beats a line of the job script, so it stays only if we do not set that option.
    """
    ours = {*(parameters or ()), *(parameters or {}).get("additional_parameters", ())}

    def stays(name: str) -> bool:
        if (option := name.removeprefix("SBATCH_").lower()) != name.lower():
            return not (
                option in ours or _SBATCH_OURS.fullmatch(option) or ("gres" in ours and "gpu" in option)
            )
        return name in _CLUSTER_VARIABLES or not name.startswith(_INHERITED)

    environment = {name: value for name, value in os.environ.items() if stays(name)}
    # Jobs need this environment to find Python's libraries. So only the variables that this one assigns are kept.
    if "=" in (exported := environment.pop("SBATCH_EXPORT", "")):
        environment["SBATCH_EXPORT"] = "ALL," + re.sub(r"(?i)^(ALL|NONE|NIL),", "", exported)
    return environment


def parse_minutes(text: str) -> int:
    """Converts a time limit to minutes. It may be in any of sbatch's forms, or like 90m, 12h or 2d."""
    if text.lower() in ("unlimited", "infinite"):
        return UNLIMITED
    seconds = 0
    if match := re.fullmatch(r"(\d{1,6})([mhd])", text):
        seconds = int(match[1]) * {"m": 60, "h": 3600, "d": 86400}[match[2]]
    elif match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d\d?){0,2})", text):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(
            part * unit for part, unit in zip(parts, units, strict=False)
        )
    if not seconds:
        raise UserError(
            f"Cannot read --time={text}. Write it like 12:00:00, 2-00:00:00, 12h, 90 (minutes) or UNLIMITED."
        )
    return -(-seconds // 60)


@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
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

    @property
    def runs_per_task(self) -> int:
        return self.runs_per_gpu * max(1, self.gpus)

    def parameters(self, num_envs: int) -> dict[str, Any]:
        """Checks the options, and returns them as keyword arguments for submitit's `SlurmExecutor`."""
        extra: dict[str, Any] = {"requeue": True}
        for option in self.sbatch:
            name, equals, value = option.removeprefix("--").partition("=")
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise UserError(
                    f"Cannot read --sbatch={option!r}. Write it like --sbatch=qos=long or --sbatch=exclusive."
                )
            if name in _OURS:
                raise UserError(f"The launcher sets sbatch's --{name} itself. Drop it from --sbatch.")
            extra[name.replace("-", "_")] = value if equals else True
        if self.mem and not re.fullmatch(r"\d+[KMGT]?B?", self.mem, re.IGNORECASE):
            raise UserError(f"Cannot read --mem={self.mem}. Write it like 8G or 8000M.")
        minutes = parse_minutes(self.time or os.environ.get("SBATCH_TIMELIMIT") or "24:00:00")
        if minutes == UNLIMITED:
            extra["time"] = "UNLIMITED"
        memory = f"{(2 if self.gpus else 1) * 2 * self.runs_per_task * MEMORY_PER_RUN >> 20}M"
        parameters = {
            "job_name": "batch_rl",
            "partition": self.partition,
            "account": self.account,
            "time": minutes,
            "cpus_per_task": self.cpus
            or self.runs_per_task * max(2, cores_needed(num_envs, gpu=self.gpus > 0)),
            "gres": f"gpu:{self.gpus}" if self.gpus else None,
            "mem": self.mem or (None if {"mem_per_cpu", "mem_per_gpu"} & set(extra) else memory),
            "signal_delay_s": min(90, 15 * minutes),
            "array_parallelism": self.max_parallel or 10_000,
            "setup": list(self.setup),
            "stderr_to_stdout": True,
            "additional_parameters": extra,
        }
        parameters["srun_args"] = [
            # From Slurm 22.05 on, srun no longer inherits this from sbatch.
            f"--cpus-per-task={extra.get('cpus_per_task', parameters['cpus_per_task'])}",
            # It does inherit sbatch's --export, and would then drop whatever the setup lines have set.
            "--export=ALL",
        ]
        for text in (self.partition, self.account, *self.sbatch):
            if text and not text.isprintable():
                raise UserError(f"An sbatch option must be one line of text, not {text!r}.")
        return {name: value for name, value in parameters.items() if value is not None}
