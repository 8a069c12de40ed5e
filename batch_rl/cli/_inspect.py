"""Shows the settings, size and returns per shard of each run under PATH."""

import argparse
import json
import textwrap
from pathlib import Path
from typing import NamedTuple

from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.console.table import table_lines
from batch_rl.console.wording import format_bytes, numbered, on_or_off, plain
from batch_rl.storage.compact import is_compact, shards_to_make
from batch_rl.storage.copies import split_copies
from batch_rl.storage.discovery import find_runs
from batch_rl.storage.layout import RunFolder, numbered_files
from batch_rl.storage.manifest import Manifest, ShardInfo, spec_options
from batch_rl.storage.provenance import FirstWeights, Original, Player
from batch_rl.storage.records import to_fields

_Shard = dict[str, float]  # A shard's entry in the JSON, and its row in the table.


class _Run(NamedTuple):
    folder: RunFolder
    manifest: Manifest
    copies: list[str]  # They add nothing to the totals.
    policies: list[int]
    shards: list[_Shard]


def add_flags(parser: Parser) -> None:
    parser.argument("path", "PATH", "a run, a game's folder, a root of games, or a dataset's name")
    parser.switch("--json", "print totals and a record per run")


def run(flags: argparse.Namespace) -> None:
    found, copies = split_copies(find_runs(flags.path), same_scores=True)
    runs = [
        _Run(
            folder,
            manifest,
            [str(copy.root) for copy, original in copies.items() if original == folder],
            [number for number, _ in numbered_files(folder.policies)],
            _shard_rows(folder, manifest),
        )
        for folder, manifest in found
    ]
    totals = _totals([shard for run in runs for shard in run.shards])
    if flags.json:
        print(json.dumps({**totals, "runs": list(map(_fields, runs))}, indent=1))
        return
    say("\n\n".join("\n".join(map(plain, _lines(run))) for run in runs))
    if len(runs) > 1:
        say(f"\nIn all: {len(runs)} runs, {totals['steps']:,} steps, {format_bytes(totals['bytes'])}")


def _shard_rows(folder: RunFolder, manifest: Manifest) -> list[_Shard]:
    to_make = shards_to_make(folder, manifest)
    rows = []
    for info in manifest.shards:
        frames, *others = folder.shard_files(info.index)
        rows.append(_shard_row(info, others if info.index in to_make else [frames, *others]))
    return rows


def _shard_row(info: ShardInfo, paths: list[Path]) -> _Shard:
    sizes = [path.stat().st_size for path in paths if path.exists()]
    counts = {"index": info.index, "steps": info.steps, "episodes": info.episodes}
    files = {"bytes": sum(sizes), "missing_files": len(paths) - len(sizes)}
    return {**counts, "mean_return": info.mean_return, **files}


def _totals(shards: list[_Shard]) -> dict[str, float]:
    return {key: sum(shard[key] for shard in shards) for key in ("steps", "episodes", "bytes")}


def _fields(run: _Run) -> dict[str, object]:
    """Returns a run's entry in the JSON."""
    manifest = to_fields(run.manifest)
    del manifest["platforms"]
    return {
        "path": str(run.folder.root),
        "copies": run.copies,
        **manifest,
        **_totals(run.shards),
        "policies": run.policies,
        "made_by": [
            {"first": iterations[0], "last": iterations[-1], "platform": platform.facts()}
            for iterations, platform in run.manifest.stretches()
        ],
        "shards": run.shards,
    }


def _lines(run: _Run) -> list[str]:
    manifest, spec, totals = run.manifest, run.manifest.environment, _totals(run.shards)
    weights = manifest.parent(FirstWeights)
    players = [parent.checksum for parent in manifest.parents if isinstance(parent, Player)]
    original = manifest.parent(Original)
    size = f"{totals['steps']:,} steps, {totals['episodes']:,} episodes, {format_bytes(totals['bytes'])}"
    if is_compact(run.folder, manifest):
        size += " without the frames, which are made on first use"
    options = [f"{name} {value}" for name, value in spec_options(spec).items()]
    if spec.sticky_probability not in (0, 0.25):
        options.append(f"sticky_probability {spec.sticky_probability}")
    facts = {
        "Game": f"{spec.game}, sticky actions {on_or_off(spec.sticky_probability)}",
        "Options": ", ".join(options),
        "ROM MD5": spec.rom_md5,
        "Agent": manifest.agent + ("" if manifest.seed is None else f", seed {manifest.seed}"),
        "Protocol": manifest.protocol,
        "Frames": f"{spec.observation_dtype} {spec.observation_shape}, stack {spec.stack_size}, "
        f"skip {spec.frame_skip or 'unknown'}",
        "Actions": " ".join(spec.action_names),
        "Emulators": manifest.num_envs if manifest.num_envs > 1 else None,
        "Iterations": manifest.planned_iterations
        and f"{manifest.iterations} of {manifest.planned_iterations}",
        "Size": None if manifest.offline else size,
        "Began from": weights and weights.path,
        "Trained on" if manifest.offline else "Mixed with": _data(manifest),
        "Played by": f"the policy {players[0]}"
        if len(players) == 1
        else players and f"{len(players)} policies",
        "Derived": original
        and f"from the run {original.checksum}, subset {original.subset}, seed {original.seed}, ram {original.ram}",
        "Policies": " ".join(map(str, run.policies)),
        "Lacks": ", ".join(manifest.missing),
        "Copies": ", ".join(run.copies),
    }
    lines = [str(run.folder.root), *(f"  {name:12}{value}" for name, value in facts.items() if value)]
    lines += _made_by(manifest)
    if run.shards:
        header = ["", "shard", "steps", "episodes", "mean return", "size", ""]
        lines += ["", *table_lines([header, *map(_cells, run.shards)], right=range(6))]
    return lines


def _cells(shard: _Shard) -> list[str]:
    counts = str(shard["index"]), f"{shard['steps']:,}", f"{shard['episodes']:,}"
    note = "(files are missing)" if shard["missing_files"] else ""
    return ["", *counts, f"{shard['mean_return']:,.1f}", format_bytes(shard["bytes"]), note]


def _data(manifest: Manifest) -> str | None:
    if not (data := manifest.fixed_data):
        return None
    if not (paths := ", ".join(run.path for run in manifest.data_runs)):
        return "data that its rebuilt manifest does not know"
    return f"{data.steps:,} steps ({data.subset}, mean return {data.mean_return:,.1f}) of {paths}"


def _made_by(manifest: Manifest) -> list[str]:
    """Describes the first platform in full, and then only what changed."""
    lines: list[str] = []
    before: dict[str, str | int] = {}
    for iterations, platform in manifest.stretches() if manifest.platforms else ():
        now = platform.facts()
        words = [
            f"{key} {now.get(key, 'none')}" + (f" (was {before[key]})" if key in before else "")
            for key in {**before, **now}
            if now and before.get(key) != now.get(key)
        ]
        text = ", ".join(words) or ("as before" if now else "not recorded")
        lines += textwrap.wrap(
            f"{numbered('iteration', iterations)}: {text}",
            110,
            initial_indent=f"  {'Changed' if lines else 'Made by':12}",
            subsequent_indent=" " * 16,
            break_on_hyphens=False,
        )
        before = now or before
    return lines
