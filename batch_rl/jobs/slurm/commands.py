"""Runs Slurm's commands, and reads its queue."""

import getpass
import subprocess
from collections.abc import Mapping

from batch_rl.errors import UserError
from batch_rl.jobs.slurm.options import clean_environment


def ask(
    *command: str,
    script: str = "",
    environment: Mapping[str, str] | None = None,
    seconds: float | None = None,
) -> tuple[str, str | None]:
    """Returns what a Slurm command prints, and its complaint if it fails or takes more than `seconds`."""
    try:
        result = subprocess.run(
            command,
            input=script,
            env=environment or clean_environment(),
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=seconds,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", str(error)
    return result.stdout, " ".join(result.stderr.split()) if result.returncode else None


def queued_jobs(*, everyones: bool = False, seconds: float | None = None) -> set[str]:
    """Returns the ids of this user's pending and running array tasks, including those in hidden partitions."""
    user = [] if everyones else [f"--user={getpass.getuser()}"]
    ids, error = ask("squeue", "--all", "--noheader", "--array", "--format=%i", *user, seconds=seconds)
    if error is not None:
        raise UserError(f"squeue failed, so nothing was submitted: {error}")
    return set(ids.split())
