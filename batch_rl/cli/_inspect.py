"""Shows the settings, size and returns per shard of each run under PATH."""

import argparse
import dataclasses
import json
from typing import Any

from batch_rl.dataset._discovery import find_runs
from batch_rl.dataset._layout import SHARD_FIELDS, RunFolder, numbered_files
from batch_rl.dataset._manifest import FORMAT_VERSION, read_manifest
from batch_rl.experiment._wording import format_bytes


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, a game's folder, or a root of games")
    parser.add_argument("--json", action="store_true", help="print totals and a record per run")


def run(flags: argparse.Namespace) -> None:
    runs = [_describe(folder) for folder in find_runs(flags.path)]
    totals = {key: sum(run[key] for run in runs) for key in ("steps", "episodes", "bytes")}
    if flags.json:
        print(json.dumps({**totals, "runs": runs}, indent=1))
        return
    print("\n\n".join("\n".join(_lines(run)) for run in runs))
    if len(runs) > 1:
        print(f"\nIn all: {len(runs)} runs, {totals['steps']:,} steps, {format_bytes(totals['bytes'])}")


def _describe(folder: RunFolder) -> dict[str, Any]:
    manifest = read_manifest(folder)
    shards = []
    for info in manifest.shards:
        paths = [
            folder.sidecar(info.index),
            *(folder.shard_file(field, info.index) for field in SHARD_FIELDS),
        ]
        sizes = [path.stat().st_size for path in paths if path.exists()]
        fields = {key: getattr(info, key) for key in ("index", "steps", "episodes", "mean_return")}
        shards.append({**fields, "bytes": sum(sizes), "missing_files": len(paths) - len(sizes)})
    return {
        "path": str(folder.root),
        "format_version": FORMAT_VERSION,
        **dataclasses.asdict(dataclasses.replace(manifest, shards=())),
        **{key: sum(shard[key] for shard in shards) for key in ("steps", "episodes", "bytes")},
        "policies": [number for number, _ in numbered_files(folder.policies)],
        "shards": shards,
    }


def _lines(run: dict[str, Any]) -> list[str]:
    spec, source = run["environment"], run["source"]
    planned = f" of {run['planned_iterations']}" if run["planned_iterations"] else ""
    facts = {
        "Game": f"{spec['game']}, sticky actions {'on' if spec['sticky_probability'] else 'off'}",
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
