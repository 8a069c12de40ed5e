"""The facts that `batch-rl inspect` shows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from batch_rl.storage.discovery import PathLike, find_runs_and_copies
from batch_rl.storage.layout import RunFolder, numbered_files
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.records import to_fields


def describe_runs(path: PathLike) -> dict[str, Any]:
    """Returns the total `steps`, `episodes` and `bytes` under `path`, and a record of each of its `runs`.

    A copy of a run is listed under that run's `copies`, and adds nothing to the totals.
    """
    found, copies = find_runs_and_copies(path)
    runs = [
        _describe(folder, manifest, [copy for copy, original in copies.items() if original == folder])
        for folder, manifest in found
    ]
    return {**{key: sum(run[key] for run in runs) for key in ("steps", "episodes", "bytes")}, "runs": runs}


def _describe(folder: RunFolder, manifest: Manifest, copies: Sequence[RunFolder]) -> dict[str, Any]:
    shards = []
    for info in manifest.shards:
        paths = folder.shard_files(info.index)
        sizes = [path.stat().st_size for path in paths if path.exists()]
        fields = {key: getattr(info, key) for key in ("index", "steps", "episodes", "mean_return")}
        shards.append({**fields, "bytes": sum(sizes), "missing_files": len(paths) - len(sizes)})
    return {
        "path": str(folder.root),
        "copies": [str(copy.root) for copy in copies],
        **to_fields(dataclasses.replace(manifest, platforms=(), shards=())),
        **{key: sum(shard[key] for shard in shards) for key in ("steps", "episodes", "bytes")},
        "policies": [number for number, _ in numbered_files(folder.policies)],
        "made_by": [
            {"first": iterations[0], "last": iterations[-1], "platform": platform.facts()}
            for iterations, platform in manifest.stretches()
        ],
        "shards": shards,
    }
