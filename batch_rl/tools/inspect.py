"""The facts that `batch-rl inspect` shows."""

import dataclasses
from typing import Any

from batch_rl.dataset.discovery import PathLike, find_runs
from batch_rl.dataset.layout import RunFolder, numbered_files
from batch_rl.dataset.manifest import format_of, read_manifest


def describe_runs(path: PathLike) -> dict[str, Any]:
    """Returns the total `steps`, `episodes` and `bytes` under `path`, and a record of each of its `runs`."""
    runs = [_describe(folder) for folder in find_runs(path)]
    return {**{key: sum(run[key] for run in runs) for key in ("steps", "episodes", "bytes")}, "runs": runs}


def _describe(folder: RunFolder) -> dict[str, Any]:
    manifest = read_manifest(folder)
    shards = []
    for info in manifest.shards:
        paths = folder.shard_files(info.index)
        sizes = [path.stat().st_size for path in paths if path.exists()]
        fields = {key: getattr(info, key) for key in ("index", "steps", "episodes", "mean_return")}
        shards.append({**fields, "bytes": sum(sizes), "missing_files": len(paths) - len(sizes)})
    return {
        "path": str(folder.root),
        "format_version": format_of(manifest.environment),
        **dataclasses.asdict(dataclasses.replace(manifest, shards=())),
        **{key: sum(shard[key] for shard in shards) for key in ("steps", "episodes", "bytes")},
        "policies": [number for number, _ in numbered_files(folder.policies)],
        "protocol": manifest.shards[-1].platform.get("protocol") if manifest.shards else None,
        "parents": manifest.parents,
        "made_by": [stretch._asdict() for stretch in manifest.stretches()],
        "shards": shards,
    }
