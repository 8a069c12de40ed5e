"""Each way of playing that the matrix lacks, and the comparison of what two versions scored and logged.

Run as `python -m release.playing CASE FOLDER`, it calls `batch_rl.collect` for one of `_COLLECTIONS`.
"""

import contextlib
import csv
import itertools
import json
import sys
import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from release import NEW_ARRAYS

_SMALL = "--game=Breakout --seed=1 Environment.screen_size=36 Runner.max_steps_per_episode=170"
_BRIEF = "Runner.num_iterations=2 Runner.training_steps=250 Runner.evaluation_steps=0 Runner.compute_path=xla"
_LEARNS = (
    "Agent.min_replay_history=60 Agent.epsilon_decay_period=200 Agent.epsilon_train=0.2 Agent.batch_size=8"
)
_TRAIN = "train --gin_files=configs"

# The release trains these, and both versions then play them.
_POLICIES = {
    "breakout": f"{_TRAIN}/dqn_adam.gin {_SMALL} {_BRIEF} {_LEARNS} Runner.num_eval_envs=3",
    "cartpole": f"{_TRAIN}/cartpole.gin --seed=1 {_BRIEF} {_LEARNS}",
}
_EVALUATE = "evaluate policies/breakout --json --epsilon=0.3"
_FROZEN = "collect policies/breakout {} --epsilon=0.3 --steps=500 --shard_steps=250 --seed=2"
_RANDOM = f"{_TRAIN}/random.gin --base_dir={{}} {_SMALL} {_BRIEF}"
# Commands of `batch-rl`, in which {} is the folder to write. The other words without dashes are gin bindings.
_COMMANDS = {
    "evaluate-one-emulator": f"{_EVALUATE} --episodes=1",
    "evaluate-in-halves": f"{_EVALUATE} --episodes=8",
    "evaluate-not-sticky": f"{_EVALUATE} --episodes=4 --nosticky_actions --noop_max=0",
    "evaluate-no-ops": f"{_EVALUATE} --episodes=4 --nosticky_actions --noop_max=20",
    "evaluate-default-no-ops": f"{_EVALUATE} --episodes=4 --nosticky_actions",
    "evaluate-cartpole": "evaluate policies/cartpole --json --epsilon=0.3 --episodes=25",
    "frozen": _FROZEN,
    "frozen-many": f"{_FROZEN} --num_envs=3",
    "random-many": f"{_RANDOM} Runner.num_envs=4 Runner.num_workers=2 Environment.noop_max=9",
    "pqn": f"""{_TRAIN}/pqn.gin --base_dir={{}} {_SMALL} {_BRIEF} Runner.num_envs=3 Agent.rollout_length=16
        Agent.batch_size=24 Agent.epsilon_decay_period=300 Agent.epsilon_train=0.3 Agent.bootstrap_on_timeout=True
        Environment.terminal_on_life_loss=True Runner.evaluation_steps=400 Runner.num_eval_envs=3""",
    "fine-tuned": f"""{_TRAIN}/dqn_adam.gin --base_dir={{}} {_SMALL} {_BRIEF} {_LEARNS} Runner.num_envs=2
        --replay_dir=policies/breakout Agent.offline_share=0.5 Agent.replay_scheme=prioritized""",
    "report": """train-offline --gin_files=configs/offline/bc.gin --base_dir={} --replay_dir=policies/breakout
        Runner.num_iterations=1 Runner.training_steps=4 Runner.evaluation_steps=1 Runner.num_eval_envs=1""",
}
# Arguments of `batch_rl.collect`, and of the environment. The policy raises at the call `fails_at`.
_COLLECTIONS: dict[str, dict[str, Any]] = {
    "python": {"num_envs": 1},
    "python-no-ops": {"num_envs": 1, "noop_max": 12},
    "python-many": {"num_envs": 3, "noop_max": 12},
    "python-fire": {"num_envs": 3, "fire_on_reset": True},
    "python-interrupted": {"num_envs": 3, "fire_on_reset": True, "fails_at": 150},
}
# The changelog says why these differ from version 0.2, or are new since.
_CHANGED_SINCE_0_2 = {
    *("evaluate-default-no-ops", "frozen-many", "random-many"),
    *("python-many", "python-fire", "python-interrupted"),
}
_SCORES = ("steps", "updates", "train_return", "train_episodes", "eval_return", "eval_episodes", "eval_steps")


def _command(text: str) -> list[str]:
    words = text.split()
    return ["batch_rl", *(f"--gin_bindings={w}" if "=" in w and w[0] != "-" else w for w in words)]


def policy_commands() -> dict[str, list[str]]:
    return {name: _command(f"{text} --base_dir=policies/{name}") for name, text in _POLICIES.items()}


def cases(release: Path) -> list[str]:
    """The cases that must come out as they do with the release whose source is in this folder."""
    version = tomllib.loads((release / "pyproject.toml").read_text())["project"]["version"]
    changed = _CHANGED_SINCE_0_2 if version.startswith("0.2.") else set()
    return [name for name in (*_COMMANDS, *_COLLECTIONS) if name not in changed]


def commands(folder: str, names: list[str]) -> dict[str, list[str]]:
    """The commands that play these cases into `folder`."""
    found = {name: _command(text.format(f"{folder}/{name}")) for name, text in _COMMANDS.items()}
    found |= {name: [__name__, name, f"{folder}/{name}"] for name in _COLLECTIONS}
    run = f"{folder}/report"
    table = ["batch_rl", "report", run, "--normalize=data", f"--output={run}.html", f"--csv={run}.csv"]
    return {**{name: found[name] for name in names}, "table": table}


def _collect(folder: str, *, noop_max: int = 0, fails_at: int | None = None, **options: Any) -> None:
    import batch_rl

    calls = itertools.count()

    def policy(states: Any) -> Any:
        """It leans towards an action that depends on every frame of the state."""
        if next(calls) == fails_at:
            raise InterruptedError
        return 0.1 + 0.6 * np.eye(4)[states.reshape(len(states), -1).sum(axis=1) % 4]

    game = batch_rl.atari_environment("Breakout", screen_size=24, max_episode_steps=200, noop_max=noop_max)
    for steps in (500, 900):  # The second call carries on.
        with contextlib.suppress(InterruptedError):
            batch_rl.collect(policy, folder, game=game, steps=steps, shard_steps=300, seed=3, **options)


def _outcome(run: Path, printed: str) -> dict[str, Any]:
    """What a case scored and logged."""
    if run.name.startswith("evaluate"):
        result = next(json.loads(line) for line in printed.splitlines() if line.startswith("{"))
        return {key: result[key] for key in ("returns", "lengths")}
    if run.name == "report":
        with run.with_suffix(".csv").open(newline="") as file:
            return {"random_return": next(csv.DictReader(file))["random_return"]}
    found: dict[str, Any] = {path.name: path.read_bytes() for path in run.glob("replay_logs/*")}
    for path in (*run.glob("meta/*"), *run.glob("checkpoints/*")):
        with np.load(path) as arrays:
            names = (name for name in arrays if name.startswith("playing/") or path.parent.name == "meta")
            found |= {
                f"{name} of {path.name}": arrays[name].tobytes() for name in names if name not in NEW_ARRAYS
            }
    for path in run.glob("metrics.jsonl"):
        for line in map(json.loads, path.read_text().splitlines()):
            found |= {f"{key} of iteration {line['iteration']}": line.get(key) for key in _SCORES}
    return found


def compare(scratch: Path, name: str, printed: dict[str, str]) -> tuple[str, list[str]]:
    """Returns a case's title, and what differs. `printed` has the case's output, by each version's folder."""
    old, new = (_outcome(scratch / folder / name, text) for folder, text in printed.items())
    differing = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return f"playing: {name} ({len(old)} files and scores)", differing[:8] if old else ["nothing was written"]


if __name__ == "__main__":
    _collect(sys.argv[2], **_COLLECTIONS[sys.argv[1]])
