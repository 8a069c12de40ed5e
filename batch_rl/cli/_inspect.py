"""Shows the settings, size and returns per shard of each run under PATH."""

import argparse
import json
import textwrap
from typing import Any

from batch_rl.console.table import table_lines
from batch_rl.console.wording import format_bytes, numbered, on_or_off, plain
from batch_rl.dataset.summary import describe_runs
from batch_rl.storage.manifest import parse_spec, spec_options

_DERIVED = "from the run {checksum}, subset {subset}, seed {seed}, ram {ram}"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, a game's folder, or a root of games")
    parser.add_argument("--json", action="store_true", help="print totals and a record per run")


def run(flags: argparse.Namespace) -> None:
    facts = describe_runs(flags.path)
    if flags.json:
        print(json.dumps(facts, indent=1))
        return
    runs = facts["runs"]
    print("\n\n".join("\n".join(map(plain, _lines(run))) for run in runs))
    if len(runs) > 1:
        print(f"\nIn all: {len(runs)} runs, {facts['steps']:,} steps, {format_bytes(facts['bytes'])}")


def _lines(run: dict[str, Any]) -> list[str]:
    spec, offline = parse_spec(run["environment"]), run["offline"]
    planned = f" of {run['planned_iterations']}" if run["planned_iterations"] else ""
    size = f"{run['steps']:,} steps, {run['episodes']:,} episodes, {format_bytes(run['bytes'])}"
    options = [f"{name} {value}" for name, value in spec_options(spec).items()]
    if spec.sticky_probability not in (0, 0.25):
        options.append(f"sticky_probability {spec.sticky_probability}")
    facts = {
        "Game": f"{spec.game}, sticky actions {on_or_off(spec.sticky_probability)}",
        "Options": ", ".join(options),
        "ROM MD5": spec.rom_md5,
        "Agent": run["agent"] + ("" if run["seed"] is None else f", seed {run['seed']}"),
        "Protocol": run["protocol"],
        "Frames": f"{spec.observation_dtype} {spec.observation_shape}, stack {spec.stack_size}, "
        f"skip {spec.frame_skip or 'unknown'}",
        "Actions": " ".join(spec.action_names),
        "Emulators": run["num_envs"] if run["num_envs"] > 1 else None,
        "Iterations": f"{run['iterations']}{planned}" if planned else None,
        "Size": None if offline else size,
        "Began from": ", ".join(parent["path"] for parent in _parents(run, "first_weights")),
        "Trained on" if offline else "Mixed with": run["fixed_data"] and _data(run),
        "Played by": ", ".join(f"the policy {parent['checksum']}" for parent in _parents(run, "player")),
        "Derived": ", ".join(map(_DERIVED.format_map, _parents(run, "original"))),
        "Policies": " ".join(map(str, run["policies"])),
        "Lacks": ", ".join(run["missing"]),
        "Copies": ", ".join(run["copies"]),
    }
    lines = [run["path"], *(f"  {name:12}{value}" for name, value in facts.items() if value)]
    lines += _made_by(run["made_by"])
    if run["shards"]:
        header = ["", "shard", "steps", "episodes", "mean return", "size", ""]
        lines += ["", *table_lines([header, *map(_shard_cells, run["shards"])], right=range(6))]
    return lines


def _shard_cells(shard: dict[str, Any]) -> list[str]:
    figures = f"{shard['steps']:,}", f"{shard['episodes']:,}", f"{shard['mean_return']:,.1f}"
    missing = "(files are missing)" if shard["missing_files"] else ""
    return ["", shard["index"], *figures, format_bytes(shard["bytes"]), missing]


def _parents(run: dict[str, Any], role: str) -> list[dict[str, Any]]:
    return [parent for parent in run["parents"] if parent["role"] == role]


def _data(run: dict[str, Any]) -> str:
    data, paths = run["fixed_data"], [parent["path"] for parent in _parents(run, "data")]
    if not paths:
        return "data that its rebuilt manifest does not know"
    return f"{data['steps']:,} steps ({data['subset']}, mean return {data['mean_return']:,.1f}) of {', '.join(paths)}"


def _made_by(stretches: list[dict[str, Any]]) -> list[str]:
    """The first platform in full, and then only what changed."""
    lines: list[str] = []
    before: dict[str, Any] = {}
    for stretch in stretches if any(stretch["platform"] for stretch in stretches) else ():
        now = stretch["platform"]
        words = [
            f"{key} {now.get(key, 'none')}" + (f" (was {before[key]})" if key in before else "")
            for key in {**before, **now}
            if now and before.get(key) != now.get(key)
        ]
        span = numbered("iteration", range(stretch["first"], stretch["last"] + 1))
        text = ", ".join(words) or ("as before" if now else "not recorded")
        lines += textwrap.wrap(
            f"{span}: {text}",
            110,
            initial_indent=f"  {'Changed' if lines else 'Made by':12}",
            subsequent_indent=" " * 16,
            break_on_hyphens=False,
        )
        before = now or before
    return lines
