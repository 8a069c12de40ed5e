"""NVIDIA's Multi-Process Service (MPS), under which several processes' kernels run on one GPU at the same time."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from batch_rl.errors import UserError
from batch_rl.system.gpus import Gpus, numbers_are_ambiguous, uuids

MOST_CLIENTS = 48  # Per GPU, from Volta on.
MPS_LOGS = ".mps"  # The folder in a launch's root.
_CONTROL = "nvidia-cuda-mps-control"
_PIPES, _LOGS = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"
# The daemon detaches itself. So this shell keeps it, until its input closes, as that does however its owner ends.
# Clients then have a minute to finish. The daemon can drop a command that comes together with another.
_KEEPER = f"""
if {_CONTROL} -d </dev/null; then
    trap '' INT TERM HUP USR2
    exec >/dev/null 2>&1
    read -r _
    for _ in 1 2 3; do echo 'quit -t 60' | {_CONTROL} && break; sleep 1; done
else
    echo "It exited with status $?."
fi
rm -r "${_PIPES}"
"""


def why_no_mps(gpus: Gpus) -> str | None:
    """Returns a sentence on why no daemon can be started for these GPUs, or None if one can."""
    if not gpus.ids:
        return "JAX finds no NVIDIA GPU here."
    if _PIPES in os.environ:
        return f"{_PIPES} is set, so runs already use the MPS daemon that it names."
    if not shutil.which(_CONTROL):
        return f"There is no {_CONTROL} on the PATH. It comes with NVIDIA's driver; on Debian, in nvidia-cuda-mps."
    if numbers_are_ambiguous(gpus.ids):
        return "The GPUs differ, so name them by UUID in CUDA_VISIBLE_DEVICES, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
    return None


def check_mps(gpus: Gpus) -> None:
    if reason := why_no_mps(gpus):
        raise UserError(f"--mps cannot start a daemon. {reason} Without --mps, runs take turns on a GPU.")


@contextlib.contextmanager
def under_mps(gpus: Gpus, logs: Path | None) -> Iterator[Gpus]:
    """Runs a daemon that nothing else uses, and yields the GPUs as its clients must see them.

    Its logs go in a new folder within `logs`. If that is None, no daemon is wanted, and none is started.
    It changes no GPU's compute mode, so it needs no root.
    """
    if not logs:
        yield gpus
        return
    check_mps(gpus)
    logs.mkdir(parents=True, exist_ok=True)
    # A daemon numbers its GPUs afresh for its clients, so they are named by UUID. A socket's path must be short.
    ids = uuids(gpus.ids)
    folders = {
        _PIPES: tempfile.mkdtemp(prefix="mps-", dir="/tmp"),
        _LOGS: tempfile.mkdtemp(dir=logs.absolute()),
    }
    with subprocess.Popen(
        ["sh", "-c", _KEEPER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, **folders, "CUDA_VISIBLE_DEVICES": ",".join(ids)},
        start_new_session=True,
    ) as keeper:
        assert keeper.stdout
        said = " ".join(keeper.stdout.read().split())
        if "It exited with status" in said:
            raise UserError(
                f"The MPS daemon did not start: {said} Its logs are in {folders[_LOGS]}. Try without --mps."
            )
        yield gpus._replace(ids=ids, variables=folders)
