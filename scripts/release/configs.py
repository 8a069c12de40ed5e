"""Dry runs of a release's gin files and gin names, and the comparison of the settings that they print."""

import re
from pathlib import Path
from typing import Any

ONLINE, OFFLINE = "batch_rl.baselines.train", "batch_rl.fixed_replay.train"
_SMALL = "--gin_bindings=Environment.screen_size=36"  # The least that unpadded convolutions take.
# The offline dry runs need data.
DATA_COMMAND = [
    *(ONLINE, "--base_dir=data", "--gin_files=configs/random.gin", _SMALL),
    *(
        f"--gin_bindings=Runner.{b}"
        for b in ("num_iterations=1", "training_steps=1", "max_steps_per_episode=50")
    ),
]

# Settings that version 0.2.0 had wrong: the gin name, and the right value. The changelog has the upgrade steps.
_CORRECTIONS = {
    ("Agent.name", "'expert'"),
    ("Agent.name", "'rainbow'"),
    ("Agent.bootstrap_on_timeout", "True"),
    ("Runner.num_iterations", "1000"),
    ("Runner.eval_noop_max", "None"),
    ("Runner.eval_noop_max", "30"),
}

Commands = dict[str, list[str]]
Results = dict[str, dict[str, Any]]


def _dry_run(file: Path, *, offline: bool) -> list[str]:
    """The data is too short for the papers' subsets, so an offline run takes all of it."""
    return [
        *([OFFLINE, "--replay_dir=data", "--subset=all"] if offline else [ONLINE]),
        f"--gin_files={file}",
        "--dry_run",
    ]


def dry_runs(release: Path, scratch: Path) -> Commands:
    """A command per config that the release ships, and per section of gin_names.txt."""
    commands = {
        str(path.relative_to(release)): _dry_run(path, offline="offline" in path.parent.name)
        for path in sorted(release.glob("configs/**/*.gin"))
    }
    if fine_tune := commands.get("configs/fine_tune.gin"):  # It only amends an agent's config.
        fine_tune.insert(1, f"--gin_files={release}/configs/dqn.gin")
    _, *sections = re.split(r"^\[(.*)\]$", (Path(__file__).parent / "gin_names.txt").read_text(), flags=re.M)
    for number, (title, text) in enumerate(zip(sections[::2], sections[1::2], strict=True)):
        offline = title.startswith("offline")
        file = scratch / f"names.{number}.gin"
        file.write_text(text if offline else f"Environment.game_name = 'Pong'\n{text}")
        commands[title] = _dry_run(file, offline=offline)
    return commands


def _settings(result: dict[str, Any]) -> dict[str, str]:
    return dict(re.findall(r"^([\w./]+) = (.*)$", result["output"], re.MULTILINE))


def names(results: Results) -> set[str]:
    return {name for result in results.values() for name in _settings(result)}


def spelt_out(commands: Commands, results: Results, scratch: Path) -> Commands:
    """The same dry runs, from the settings that they printed."""
    spelt = {}
    for number, (title, result) in enumerate(results.items()):
        file = scratch / f"spelt.{number}.gin"
        file.write_text("".join(f"{name} = {value}\n" for name, value in _settings(result).items()))
        spelt[title] = _dry_run(file, offline=commands[title][0] == OFFLINE)
    return spelt


def changed(old: Results, new: Results) -> list[str]:
    """A line per setting whose value has changed. New settings are allowed."""
    problems = []
    for title in old:
        if failures := [result["output"].strip() for result in (old[title], new[title]) if result["status"]]:
            problems.append(f"{title}: {failures[0]}")
            continue
        after = _settings(new[title])
        problems += [
            f"{title}: {name} was {value}, and is {after.get(name, 'gone')}"
            for name, value in _settings(old[title]).items()
            if after.get(name) != value and (name, after.get(name)) not in _CORRECTIONS
        ]
    return problems
