"""Checks that an accelerator learns what the CPU does, and resumes exactly. Each run is a process of its own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batch_rl.errors import UserError
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.metrics_file import read_metrics
from batch_rl.system.arrays import Array
from batch_rl.usercode.modules import same_batch_rl

# Of the gradient, relative to its length. Sums in another order leave about 1e-6, and a ReLU that tips leaves more.
_TOLERANCES = {"float32": 1e-3, "highest": 1e-3}
_LOOSE_TOLERANCE = 0.1  # For the precisions that drop bits.
_SHORT = ("Runner.num_iterations=1", "Runner.evaluation_steps=0", "Runner.max_steps_per_episode=150")


class Check(NamedTuple):
    title: str
    passed: bool
    result: str


def _train(
    run: Path, flags: Sequence[str], bindings: Sequence[str], *, on_cpu: bool = False
) -> dict[str, Array]:
    """Trains, and returns the arrays of the last checkpoint."""
    command = "train-offline" if any(flag.startswith("--replay_dir") for flag in flags) else "train"
    settings = [f"--gin_bindings={binding}" for binding in (*_SHORT, *bindings)]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "batch_rl", command, f"--base_dir={run}", "--seed=0", *flags, *settings],
        env={**os.environ, **same_batch_rl(), **({"JAX_PLATFORMS": "cpu"} if on_cpu else {})},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        raise UserError(f"A short run of a shipped config failed:\n{done.stderr.strip()}")
    with np.load(max(run.glob("checkpoints/*.npz"))) as arrays:
        return {name: arrays[name] for name in arrays if name != "record"}


def _one_update(root: Path, everywhere: Sequence[str], device: Sequence[str], precision: str) -> Check:
    """Compares CQL's loss and its gradient, a tenth of which is Adam's mean after one step."""

    def update(name: str, count: int, *flags: str, on_cpu: bool = True) -> list[Array]:
        cql = ["--gin_files=configs/offline/cql.gin", f"--replay_dir={root / 'whole'}", *flags]
        bindings = [f"Runner.training_steps={4 * count}", *everywhere, *(() if on_cpu else device)]
        arrays = _train(root / name, cql, bindings, on_cpu=on_cpu)
        gradient = np.concatenate([values.ravel() for key, values in arrays.items() if "/mu/" in key])
        return [np.array(read_metrics(RunFolder(root / name))[-1].get("loss")), gradient]

    update("start", 20)  # Fresh biases are zero, which leaves every black patch exactly on ReLU's kink.
    weights = f"--init_checkpoint_dir={root / 'start'}"
    pairs = zip(update("device", 1, weights, on_cpu=False), update("cpu", 1, weights), strict=True)
    errors = [np.linalg.norm(found - expected) / np.linalg.norm(expected) for found, expected in pairs]
    result = f"the loss differs by {errors[0]:.0e}, and the gradient by {errors[1]:.0e}"
    passed = bool(np.max(errors) < _TOLERANCES.get(precision, _LOOSE_TOLERANCE))
    return Check("One update against the CPU's", passed, result)


def _exact_resume(root: Path, bindings: Sequence[str], deterministic: bool) -> Check:
    def stored(name: str, iterations: int) -> dict[str, bytes]:
        plan = ["Runner.num_envs=4", "Runner.training_steps=200", "Agent.min_replay_history=100"]
        plan += ["Agent.epsilon_decay_period=0", f"Runner.num_iterations={iterations}", *bindings]
        arrays = _train(root / name, ["--gin_files=configs/dqn_adam.gin", "--game=Breakout"], plan)
        shards = {path.name: path.read_bytes() for path in (root / name).glob("replay_logs/*")}
        return shards | {key: values.tobytes() for key, values in arrays.items()}

    stored("resumed", 1)
    if stored("resumed", 2) == stored("whole", 2):
        return Check("Exact resume", True, "the same shards, weights and moments")
    reason = "" if deterministic else ", as they may with Runner.deterministic off"
    return Check("Exact resume", not deterministic, f"a resumed run and an unbroken one differ{reason}")


def check_accelerator(
    precision: str, deterministic: bool, command_buffers: bool, everywhere: Sequence[str] = ()
) -> list[Check]:
    """Checks the accelerator path with these settings. The bindings in `everywhere` go to the CPU's runs too."""
    device = [
        "Runner.compute_path='accelerator'",
        f"Runner.precision='{precision}'",
        f"Runner.deterministic={deterministic}",
        f"Runner.command_buffers={command_buffers}",
    ]
    with tempfile.TemporaryDirectory() as root:
        # It makes the other's data.
        resume = _exact_resume(Path(root), [*everywhere, *device], deterministic)
        return [_one_update(Path(root), everywhere, device, precision), resume]
