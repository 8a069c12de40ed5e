"""Two GPUs that are not there: a driver that lists them, and a JAX that claims them and then takes the CPU."""

import os
import shutil

import pytest

needs_mps = pytest.mark.skipif(
    not shutil.which("nvidia-cuda-mps-control"), reason="needs NVIDIA's MPS daemon"
)

DRIVER = """#!/bin/sh
case "$1" in
--query-gpu=uuid) printf 'GPU-a\\nGPU-b\\n' ;;
--query-gpu=name) printf 'H100\\n%s\\n' "${SECOND_GPU:-H100}" ;;
--query-gpu=index,*) printf '0, GPU-a, 40000\\n1, GPU-b, 30000\\n' ;;
--query-gpu=utilization.gpu) echo 37 ;;
esac
"""
# A job first says which GPU it was given, and whether the daemon that its variables name answers. Jobs ask in
# turn, since the daemon can drop one of two commands that come at once.
SITE = """
import os, subprocess, sys
if any("jax.devices('cuda')" in word for word in sys.orig_argv):
    print("gpu", flush=True)
    os._exit(0)
if any("--base_dir" in word for word in sys.orig_argv):
    pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
    ask = ["flock", __file__, "nvidia-cuda-mps-control"]
    answers = pipes and not subprocess.run(ask, input=b"get_server_list\\n").returncode
    print("GIVEN", os.environ["CUDA_VISIBLE_DEVICES"], answers, pipes, flush=True)
    os.environ["JAX_PLATFORMS"] = "cpu"
"""


def pretend_gpus(folder, monkeypatch):
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(SITE)
    (folder / "nvidia-smi").write_text(DRIVER)
    (folder / "nvidia-smi").chmod(0o755)
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, str(folder), prepend=os.pathsep)
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "CUDA_MPS_PIPE_DIRECTORY"):
        monkeypatch.delenv(name, raising=False)


def given(run):
    """Returns the GPU that a run's job was given, whether a daemon answered it, and that daemon's folder."""
    (line,) = (line for line in (run / "log.txt").read_text().splitlines() if line.startswith("GIVEN"))
    return line.split()[1:]
