"""Keeps the results of `batch-rl evaluate` in the run's folder, for reports to show.

Each result is a small file of its own, so keeping one needs no lock, even while the run trains.
"""

import contextlib
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from batch_rl.errors import UserError
from batch_rl.runs.policies import SavedPolicy, load_policy
from batch_rl.storage.files import output_file
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, read_manifest
from batch_rl.storage.metrics_file import Metrics, read_metrics
from batch_rl.storage.records import parse_record, read_json_bytes, to_fields
from batch_rl.usercode.modules import short_checksum

_MAX_BYTES = 16 * 2**20


@dataclass(frozen=True)
class KeptEvaluation:
    iteration: int
    weights: str  # The checksum of the weights that played.
    history: str  # A checksum of the training that led to them, which outlives their file.
    epsilon: float
    sticky_actions: bool
    noop_max: int
    seed: int
    returns: tuple[float, ...]


def keep_evaluation(
    policy: SavedPolicy,
    *,
    epsilon: float,
    sticky_actions: bool,
    noop_max: int,
    seed: int,
    returns: Sequence[float],
) -> Path | None:
    """Writes an evaluation into the policy's run, and returns its file, or None if the policy is in no run.

    The same evaluation made again replaces its file. A folder that cannot be written raises UserError.
    """
    if not (folder := policy.run):
        return None
    weights = policy.checksum
    history = _history(read_manifest(folder), read_metrics(folder), policy.iteration)
    kept = KeptEvaluation(
        policy.iteration, weights, history, epsilon, sticky_actions, noop_max, seed, tuple(returns)
    )
    name = short_checksum(repr((weights, epsilon, sticky_actions, noop_max, seed, len(returns))).encode())
    path = folder.evaluations / f"evaluation.{policy.iteration}.{name}.json"
    with output_file(path) as temporary:
        temporary.write_text(json.dumps(to_fields(kept)) + "\n")
    return path


def read_evaluations(
    folder: RunFolder, manifest: Manifest, metrics: Sequence[Metrics]
) -> tuple[list[KeptEvaluation], list[Path]]:
    """Returns the evaluations of this run's weights, and the files that are damaged or that scored other weights."""
    kept, refused = [], []

    @functools.cache
    def weights_of(iteration: int) -> str | None:
        with contextlib.suppress(UserError):
            return load_policy(folder.root, iteration).checksum
        return None

    def belongs(evaluation: KeptEvaluation) -> bool:
        if weights := weights_of(evaluation.iteration):
            return evaluation.weights == weights
        # They were in a checkpoint that has since been replaced, or the run was copied without them.
        return evaluation.history == _history(manifest, metrics, evaluation.iteration)

    for path in sorted(folder.evaluations.glob("evaluation.*.json")):
        if (found := _parse(path)) and 0 <= found.iteration < manifest.iterations and belongs(found):
            kept.append(found)
        else:
            refused.append(path)
    return kept, refused


def _parse(path: Path) -> KeptEvaluation | None:
    """Returns None if the file is damaged, or if its numbers are missing or not finite."""
    with contextlib.suppress(OSError, ValueError):
        evaluation = parse_record(read_json_bytes(path, _MAX_BYTES), KeptEvaluation)
        if evaluation.returns and all(map(math.isfinite, (evaluation.epsilon, *evaluation.returns))):
            return evaluation
    return None


def _history(manifest: Manifest, metrics: Sequence[Metrics], iteration: int) -> str:
    """Identifies the training up to an iteration by its agent, its steps, its data and its earlier losses."""
    shards = [shard.checksums for shard in manifest.shards if shard.index <= iteration]
    # The iteration's own line is written after its weights, and so may not be there yet.
    losses = [line.get("loss") for line in metrics if line["iteration"] < iteration]
    kind = manifest.environment.game, manifest.agent, manifest.seed
    facts = [*kind, shards, manifest.data_checksums, losses]
    return short_checksum(json.dumps(facts, sort_keys=True).encode())
