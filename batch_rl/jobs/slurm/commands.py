"""Runs Slurm's commands, in an environment that lets nothing leak into the jobs."""

import contextlib
import getpass
import os
import re
import subprocess
from collections.abc import Collection

from batch_rl.errors import UserError
from batch_rl.usercode.modules import same_batch_rl

_DEFAULT_ARRAY_SIZE = 1001  # Slurm's default MaxArraySize.
# These say which cluster to talk to. Every other SLURM_ variable describes the job that we were launched from.
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_INHERITED = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_SBATCH_OURS = re.compile(r"array-inx|(no-)?requeue|output|error|open-mode|signal|timelimit|wait|mem-per-\w+")


def clean_environment(options: Collection[str] = ()) -> dict[str, str]:
    """Returns the environment for Slurm's commands, less what would leak into the jobs or override their `options`.

    An SBATCH_ variable beats a line of the job script, so it stays only if the script does not set that option.
    """

    def stays(name: str) -> bool:
        if not name.startswith("SBATCH_"):
            return name in _CLUSTER_VARIABLES or not name.startswith(_INHERITED)
        option = name.removeprefix("SBATCH_").lower().replace("_", "-")
        is_ours = option in options or _SBATCH_OURS.fullmatch(option)
        return not is_ours and not ("gres" in options and "gpu" in option)

    environment = {name: value for name, value in os.environ.items() if stays(name)}
    # Jobs need this environment to find Python's libraries. So only the variables that this one assigns are kept.
    if "=" in (exported := environment.pop("SBATCH_EXPORT", "")):
        environment["SBATCH_EXPORT"] = "ALL," + re.sub(r"(?i)^(ALL|NONE|NIL),", "", exported)
    return environment | same_batch_rl()


def ask(*command: str, script: str = "", options: Collection[str] = (), seconds: float | None = None) -> str:
    """Returns what a Slurm command prints. Raises UserError with its complaint if it fails, or takes over `seconds`.

    `script` is a job script for sbatch, and `options` are the names of those that it sets.
    """
    try:
        result = subprocess.run(
            command,
            input=script,
            env=clean_environment(options),
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=seconds,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(str(error)) from None
    if result.returncode:
        raise UserError(" ".join(result.stderr.split()))
    return result.stdout


def queued_jobs(*, everyones: bool = False, seconds: float | None = None) -> set[str]:
    """Returns the ids of this user's pending and running array tasks, including those in hidden partitions."""
    flags = ["--all", "--noheader", "--array", "--format=%i"]
    if not everyones:
        flags.append(f"--user={getpass.getuser()}")
    try:
        return set(ask("squeue", *flags, seconds=seconds).split())
    except UserError as error:
        raise UserError(f"squeue failed, so nothing was submitted: {error}") from None


def max_array_size() -> int:
    config = ""
    with contextlib.suppress(UserError):
        config = ask("scontrol", "show", "config")
    limits = re.findall(r"(?m)(?:^MaxArraySize *= *|\bmax_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_SIZE))
