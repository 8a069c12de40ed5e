"""Kills small runs with SIGKILL at seeded random moments, and compares their final bytes with unbroken runs'."""

import argparse
import collections
import glob
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SMALL = (
    "Runner.training_steps=120",
    "Runner.evaluation_steps=0",
    "Runner.policy_period=1",
    "Agent.epsilon_decay_period=500",
    "Agent.epsilon_train=0.3",
    "Agent.batch_size=8",
)
REPLAY = ("Agent.min_replay_history=100", "Agent.target_update_period=100", "Agent.replay_capacity=1000")
CONFIGS = {
    "dqn_adam": (*SMALL, *REPLAY, "Environment.screen_size=24", "Agent.replay_scheme='prioritized'"),
    "expert": (*SMALL, *REPLAY, "Environment.screen_size=36", "Agent.horizon_decay_period=1000"),
    "pqn": (*SMALL, "Environment.screen_size=36", "Agent.rollout_length=8"),
}


def start(folder: Path, config: str, num_envs: int, iterations: int) -> subprocess.Popen[bytes]:
    workers = 2 if num_envs > 1 else 0  # Set, so that worker processes are covered on one core too.
    runner = {"num_envs": num_envs, "num_workers": workers, "num_iterations": iterations}
    settings = (*CONFIGS[config], *(f"Runner.{name}={value}" for name, value in runner.items()))
    flags = [f"--base_dir={folder}", f"--gin_files=configs/{config}.gin", "--game=Breakout", "--seed=1"]
    command = [
        sys.executable,
        "-m",
        "batch_rl.baselines.train",
        *flags,
        *(f"--gin_bindings={s}" for s in settings),
    ]
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(folder.parent / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    with open(folder.parent / "stderr.txt", "wb") as stderr:
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env={**os.environ, **cache})


def errors(folder: Path) -> str:
    return f"The run ended too soon, or failed:\n{(folder.parent / 'stderr.txt').read_text()}"


def finished_iterations(folder: Path) -> int:
    path = folder / "manifest.json"
    return json.loads(path.read_bytes())["iterations"] if path.exists() else 0


def await_moment(process: subprocess.Popen[bytes], folder: Path, rng: random.Random) -> None:
    """Timed from the run's first output, since until then it has touched nothing."""
    assert process.stdout
    process.stdout.readline()
    if rng.random() < 0.75:  # Otherwise while it resumes.
        while not (line := process.stdout.readline()).startswith(b"Iteration"):
            assert line, errors(folder)
    if rng.random() < 0.4:  # Commits are brief, so they are aimed at.
        # Path.glob would raise if a resume removed the folder just then.
        while process.poll() is None and not glob.glob(".staging/*.gz", root_dir=folder):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.04))
    else:
        time.sleep(rng.uniform(0, 0.6))
    assert process.poll() is None, errors(folder)


def kill_once(folder: Path, config: str, num_envs: int, rng: random.Random) -> str:
    """Returns where the run was."""
    with start(folder, config, num_envs, 100_000) as process:
        try:
            await_moment(process, folder, rng)
        finally:
            process.kill()
    done = finished_iterations(folder)
    in_commit = any(folder.glob(".staging/*")) or any(folder.glob(f"replay_logs/*.{done}.gz"))
    return "during a commit" if in_commit else "elsewhere"


def contents(folder: Path, iterations: int) -> dict[str, object]:
    """Every shard and sidecar, the manifest, and the last policy and checkpoint. Timings are left out."""
    patterns = ("replay_logs/*", "meta/*", "manifest.json", f"policies/policy.{iterations - 1}.npz")
    files: dict[str, object] = {
        path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)
    }
    with np.load(folder / f"checkpoints/checkpoint.{iterations - 1}.npz") as checkpoint:
        files["checkpoint"] = {name: checkpoint[name].tobytes() for name in checkpoint if name != "record"}
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {**files, "metrics": [(r["iteration"], r["train_return"], r.get("loss")) for r in records]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="per number of emulators")
    parser.add_argument("--num_envs", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--config", choices=CONFIGS, default="dqn_adam")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    failed = False
    for num_envs in flags.num_envs:
        with tempfile.TemporaryDirectory() as root:
            broken, whole, rng = Path(root, "broken"), Path(root, "whole"), random.Random(flags.seed)
            places = collections.Counter(
                kill_once(broken, flags.config, num_envs, rng) for _ in range(flags.kills)
            )
            iterations = finished_iterations(broken) + 2
            for folder in (broken, whole):
                process = start(folder, flags.config, num_envs, iterations)
                process.communicate()
                assert process.returncode == 0, errors(folder)
            ours, theirs = contents(broken, iterations), contents(whole, iterations)
        differing = sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))
        verdict = (
            f"DIFFERENT: {differing[:5]}" if differing else f"all {len(ours)} files equal the unbroken run's"
        )
        print(
            f"num_envs={num_envs}: {flags.kills} kills {dict(places)}, {iterations} iterations: {verdict}",
            flush=True,
        )
        failed |= bool(differing)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
