"""Shows the settings, size and returns per shard of each run under PATH."""

import argparse
import json
from typing import Any

from batch_rl.system.wording import format_bytes, on_or_off
from batch_rl.tools.inspect import describe_runs


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, a game's folder, or a root of games")
    parser.add_argument("--json", action="store_true", help="print totals and a record per run")


def run(flags: argparse.Namespace) -> None:
    facts = describe_runs(flags.path)
    if flags.json:
        print(json.dumps(facts, indent=1))
        return
    runs = facts["runs"]
    print("\n\n".join("\n".join(_lines(run)) for run in runs))
    if len(runs) > 1:
        print(f"\nIn all: {len(runs)} runs, {facts['steps']:,} steps, {format_bytes(facts['bytes'])}")


def _lines(run: dict[str, Any]) -> list[str]:
    spec, source = run["environment"], run["source"]
    planned = f" of {run['planned_iterations']}" if run["planned_iterations"] else ""
    facts = {
        "Game": f"{spec['game']}, sticky actions {on_or_off(spec['sticky_probability'])}",
        "ROM MD5": spec["rom_md5"],
        "Agent": run["agent"] + ("" if run["seed"] is None else f", seed {run['seed']}"),
        "Frames": f"{spec['observation_dtype']} {spec['observation_shape']}, "
        f"stack {spec['stack_size']}, skip {spec['frame_skip']}",
        "Actions": " ".join(spec["action_names"]),
        "Emulators": run["num_envs"] if run["num_envs"] > 1 else None,
        "Iterations": f"{run['iterations']}{planned}" if planned else None,
        "Size": None
        if source
        else f"{run['steps']:,} steps, {run['episodes']:,} episodes, {format_bytes(run['bytes'])}",
        "Trained on": source
        and f"{source['steps']:,} steps ({source['subset']}) of {', '.join(r['path'] for r in source['runs'])}",
        "Policies": " ".join(map(str, run["policies"])),
        "Lacks": ", ".join(run["missing"]),
    }
    lines = [run["path"], *(f"  {name:12}{value}" for name, value in facts.items() if value)]
    if run["shards"]:
        lines.append(f"\n  {'shard':>5} {'steps':>10} {'episodes':>9} {'mean return':>12} {'size':>9}")
    for shard in run["shards"]:
        lines.append(
            f"  {shard['index']:5} {shard['steps']:10,} {shard['episodes']:9,} {shard['mean_return']:12,.1f} "
            f"{format_bytes(shard['bytes']):>9}{'  (files are missing)' if shard['missing_files'] else ''}"
        )
    return lines
