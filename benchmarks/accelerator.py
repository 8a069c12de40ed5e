"""Checks and times the accelerator path on whatever device JAX finds. Prints a Markdown table, within eight minutes.

Settings such as --gin_bindings=Runner.precision=tensorfloat32 go to every run on the device.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import HERE, bindings, finish, learning_flags, start, train

Row = tuple[str, str]
FAILED = "FAILED"
# Of the gradient, relative to its length. Sums in another order leave about 1e-6, and a ReLU that tips more.
TOLERANCE = {"float32": 1e-3, "highest": 1e-3}
LOOSE_TOLERANCE = 0.1  # For the precisions that drop bits.


def last_checkpoint(run: Path) -> dict[str, np.ndarray]:
    with np.load(max(run.glob("checkpoints/*.npz"))) as arrays:
        return {name: arrays[name] for name in arrays if name != "record"}


def one_update(root: Path, data: Path, device: list[str], precision: str) -> Row:
    """Compares the loss and the gradient, which after one step is a tenth of Adam's mean."""

    def update(name: str, count: int, *flags: str, **options: dict[str, str]) -> tuple[float, np.ndarray]:
        plan = bindings(
            "Runner.num_iterations=1", f"Runner.training_steps={4 * count}", "Runner.evaluation_steps=0"
        )
        cql = ["--gin_files=configs/offline/cql.gin", f"--replay_dir={data}", *plan]
        loss = train(root / name, *cql, *flags, offline=True, **options)["loss"]
        arrays = last_checkpoint(root / name)
        return loss, np.concatenate([values.ravel() for key, values in arrays.items() if "/mu/" in key])

    # Fresh biases are zero, which leaves every black patch exactly on ReLU's kink.
    update("start", 20, variables={"JAX_PLATFORMS": "cpu"})
    weights = f"--init_checkpoint_dir={root / 'start'}"
    expected = update("cpu", 1, weights, variables={"JAX_PLATFORMS": "cpu"})
    found = update("device", 1, weights, *device)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]
    verdict = "ok" if np.max(errors) < TOLERANCE.get(precision, LOOSE_TOLERANCE) else FAILED
    return (
        "One update against the CPU's",
        f"{verdict}: the loss differs by {errors[0]:.0e}, the gradient by {errors[1]:.0e}",
    )


def exact_resume(root: Path, device: list[str], deterministic: bool) -> Row:
    plan = bindings("Runner.num_envs=4", "Runner.max_steps_per_episode=150", "Agent.min_replay_history=100")
    flags = [*learning_flags("Breakout", 200), *plan, *device]
    train(root / "whole", *flags)
    for iterations in (1, 2):
        train(root / "resumed", *flags, *bindings(f"Runner.num_iterations={iterations}"))
    whole, resumed = (
        {path.name: path.read_bytes() for path in run.glob("replay_logs/*")}
        | {name: values.tobytes() for name, values in last_checkpoint(run).items()}
        for run in (root / "whole", root / "resumed")
    )
    if whole == resumed:
        return "Exact resume", "ok: the same shards, weights and moments"
    return "Exact resume", FAILED if deterministic else "no, since Runner.deterministic is off"


def measure(config: str, device: list[str], *flags: str) -> dict:
    output = finish(start([HERE / "device_loop.py", f"configs/{config}", *device, *flags]))
    for line in output.splitlines():
        if line.startswith("Note:"):
            print(line, file=sys.stderr)
    return json.loads(output.rpartition("FIGURES ")[2].splitlines()[0])


def describe(figures: dict) -> str:
    busy = f"{figures['busy']:.0%} busy with updates"
    if figures["utilisation"] is not None:
        busy += f" ({figures['utilisation']:.0%} by nvidia-smi)"
    memory = f"{figures['host_bytes'] / 1e9:.2f} GB on the host"
    if figures["device_bytes"] is not None:
        memory = f"{figures['device_bytes'] / 1e9:.2f} GB on the device, {memory}"
    return f"{figures['steps']:,.0f} steps/s, {figures['updates']:,.1f} updates/s; {busy}; {memory}"


def rows(root: Path, device: list[str]) -> Iterator[Row]:
    data = root / "data"
    train(data, *learning_flags("Breakout", 4000, "random.gin"), variables={"JAX_PLATFORMS": "cpu"})
    game = bindings("Environment.game_name='Breakout'")
    first = measure("dqn.gin", device, *game)
    platform = first["platform"]
    yield "Device", platform["device"]
    yield "Host", f"{platform['cores']} cores of {platform['cpu']}"
    yield (
        "Settings",
        ", ".join(f"{key} {platform[key]}" for key in ("batch_rl", "jax", "precision", "deterministic")),
    )
    yield one_update(root, data, device, platform["precision"])
    yield exact_resume(root, device, platform["deterministic"])
    yield "DQN on Breakout, one emulator", describe(first)
    yield "DQN on Breakout, 16 emulators", describe(measure("dqn_fast.gin", device, *game))
    yield "Offline CQL", describe(measure("offline/cql.gin", device, f"--replay_dir={data}"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gin_bindings", action="append", default=[])
    device = bindings("Runner.compute_path='accelerator'", *parser.parse_args().gin_bindings)
    began, failed = time.monotonic(), False
    print("| batch_rl's accelerator path | Result |\n|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as root:
        for title, result in rows(Path(root), device):
            print(f"| {title} | {result} |", flush=True)
            failed |= result.startswith(FAILED)
    print(f"| This benchmark took | {time.monotonic() - began:.0f} s |")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
