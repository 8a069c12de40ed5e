"""The matrix of small runs, and the comparison of what two versions wrote."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest
from batch_rl.storage.records import to_fields
from release import NEW_ARRAYS
from release.configs import OFFLINE, ONLINE

_ITERATIONS = 3
# The replay wraps, the target syncs, and with several emulators unfinished episodes cross each checkpoint.
_EVERY_RUN = """Runner.seed=1 Runner.policy_period=1 Runner.evaluation_steps=0 Runner.num_eval_envs=2
    Agent.target_update_period=60 Agent.batch_size=8 Runner.eval_noop_max=0"""
_ONLINE = """Runner.training_steps=250 Runner.max_steps_per_episode=170 Agent.min_replay_history=60
    Agent.epsilon_decay_period=200 Agent.epsilon_train=0.2 Agent.replay_capacity=400"""
_OFFLINE = "Runner.training_steps=88"
_SMALL = "--game=Breakout Environment.screen_size=24"
_PRIORITISED = "Agent.replay_scheme=prioritized"
_PRIORITISED_MANY = f"{_SMALL} {_PRIORITISED} Runner.num_envs=3 Agent.update_horizon=3"
_XLA = "Runner.compute_path=xla"  # Also for runs in which other rounding would soon change the data.
_ACCELERATOR = "Runner.compute_path=accelerator"
_EVALUATED = "Runner.evaluation_steps=50"
_OUTSIDE = """--gin_bindings=import\trelease.outside_agent Agent.name=mine Agent.network=@OwnHead
    Agent.torso=@SmallTorso SmallTorso.width=9 Agent.loss=@consistent_loss consistent_loss.weight=0.5
    Optimizer.factory=@nesterov_adam Agent.exploration=@boltzmann"""
_DATA = "--replay_dir=release/many-emulators"

# A name, a shipped config, and flags or bindings.
_RUNS = {
    "one-emulator": ("dqn", f"--game=Breakout Runner.compute_path=sparse {_EVALUATED}"),
    "many-emulators": (
        "dqn_adam",
        f"{_SMALL} Runner.num_envs=5 Runner.num_workers=2 --nosticky_actions {_XLA}",
    ),
    "prioritised": ("dqn_adam", f"{_SMALL} {_PRIORITISED}"),
    "prioritised-many": ("c51", f"{_PRIORITISED_MANY} Runner.seed=2"),
    "prioritised-many-xla": ("c51", f"{_PRIORITISED_MANY} {_XLA}"),
    "xla": ("quantile", f"{_SMALL} {_XLA} QuantileNetwork.num_atoms=5 Agent.double_q=True"),
    "accelerator": ("dqn_adam", f"{_SMALL} {_ACCELERATOR} {_EVALUATED} Runner.concurrent_evaluation=True"),
    "accelerator-many": ("rem", f"{_SMALL} {_ACCELERATOR} {_PRIORITISED} Runner.num_envs=10"),
    "random": ("random", "--game=Qbert"),
    "frozen": ("dqn_adam", f"{_SMALL} Runner.behaviour_policy='release/prioritised' {_EVALUATED}"),
    "cartpole": ("cartpole", _EVALUATED),
    "outside-agent": ("dqn_adam", f"{_SMALL} {_OUTSIDE} {_XLA}"),
    "offline-cql": ("offline/cql", f"{_DATA} --subset=50% {_EVALUATED}"),
    "offline-xla": ("offline/bcq", f"{_DATA} {_XLA} Agent.update_horizon=2"),
    "offline-accelerator": ("offline/multi_head_dqn", f"{_DATA} {_ACCELERATOR} OfflineData.preload=True"),
    "offline-from-policy": ("offline/dqn", f"{_DATA} --init_checkpoint_dir=release/prioritised"),
    "offline-cartpole": ("offline/bc", "--replay_dir=release/cartpole Agent.bootstrap_on_timeout=False"),
}
# Sums may be taken in another order than in the release. The data must be the same bytes. Now and then such rounding
# tips a ReLU, and a few units' weights then differ by more, as with seed 1 of "prioritised-many" on a Zen 5.
# To tell that from a fault, try other seeds, and the XLA path, which must give the same bytes.
_ROUNDING = 1e-3
_TIMING = re.compile(r"seconds|per_second|^share_")


def commands(folder: str, *, unfinished: bool = False) -> dict[str, list[str]]:
    """The commands that write the matrix into `folder`. Runs that read another one read it in "release"."""
    found = {}
    for name, (config, own) in _RUNS.items():
        module, shared = (OFFLINE, _OFFLINE) if config.startswith("offline/") else (ONLINE, _ONLINE)
        words = re.findall(r"[^ \n]+", f"{_EVERY_RUN} {shared} {own}")
        words.append(f"Runner.num_iterations={_ITERATIONS - unfinished}")
        flags = [word if word.startswith("--") else f"--gin_bindings={word}" for word in words]
        found[name] = [module, f"--base_dir={folder}/{name}", f"--gin_files=configs/{config}.gin", *flags]
    return found


def _arrays(path: Path) -> dict[str, Any]:
    with np.load(path) as arrays:
        return {name: arrays[name] for name in arrays if name not in ("record", *NEW_ARRAYS)}


def _contents(run: Path) -> dict[str, Any]:
    """All that a run wrote, but for timings and the version that wrote it. Its manifest is in today's format."""
    found: dict[str, Any] = {path.name: path.read_bytes() for path in run.glob("replay_logs/*")}
    found |= {f"arrays of {path.name}": _arrays(path) for path in run.glob("[cmp]*/*.npz")}
    manifest = to_fields(read_manifest(RunFolder(run)))
    del manifest["cut_short"]  # With one emulator, as in these runs of fixed policies, it changes nothing.
    manifest["platforms"] = {change["platform"]["compute_path"] for change in manifest["platforms"]}
    # An older release may know less of a parent.
    manifest["parents"] = [
        (parent["role"], parent["role"] == "first_weights" or parent["checksum"])
        for parent in manifest["parents"]
    ]
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        found |= {
            f"{key} of iteration {line['iteration']}": None if _TIMING.search(key) else value
            for key, value in line.items()
        }
    return found | {f"the manifest's {key}": value for key, value in manifest.items()}


def _gap(old: Any, new: Any) -> float:
    """0 for the same bytes, the relative error between floats, and otherwise infinity."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return max((_gap(old[key], new[key]) for key in old), default=0.0)
    if not isinstance(old, np.ndarray | float) or type(old) is not type(new):
        return 0.0 if old == new else np.inf
    old, new = np.asarray(old), np.asarray(new)
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return np.inf
    if old.tobytes() == new.tobytes():
        return 0.0
    return float(np.linalg.norm(old - new) / np.linalg.norm(old)) if old.dtype.kind == "f" else np.inf


def compare(scratch: Path, folder: str, part: str) -> Iterator[tuple[str, list[str]]]:
    """Per run, a title and what differs from the release's run."""
    for name in _RUNS:
        old, new = (_contents(scratch / side / name) for side in ("release", folder))
        gaps = {key: _gap(old.get(key, "absent"), new.get(key, "absent")) for key in {**old, **new}}
        differing = [f"{key}: {gap:.0e}" for key, gap in gaps.items() if not gap <= _ROUNDING]
        rounding = (
            f", but for rounding of {max(gaps.values()):.0e}" if any(gaps.values()) and not differing else ""
        )
        yield f"{part}: {name} ({len(old)} files and metrics{rounding})", differing[:8]
