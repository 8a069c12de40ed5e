"""Exports datasets: chooses the format, and keeps runs apart where the format has runs."""

import itertools
import shutil
from collections.abc import Callable, Sequence

import numpy as np

from batch_rl.dataset.arguments import check_positive
from batch_rl.dataset.discovery import PathLike, full_path, named_folder
from batch_rl.dataset.index import Run
from batch_rl.dataset.layout import SHARD_FIELDS, RunFolder
from batch_rl.dataset.manifest import write_manifest
from batch_rl.dataset.reader import Dataset, open_runs, read_runs, step_index
from batch_rl.dataset.shard import MAX_ROWS, Shard
from batch_rl.errors import UserError
from batch_rl.interop._export_2019 import Exported, export_2019
from batch_rl.interop._export_minari import dataset_id, export_minari
from batch_rl.interop._staging import staged_folder
from batch_rl.system.wording import numbered

_D4RL_FOLDERS = {"mixed": 1, "medium": 10, "expert": 50}
_DECISION_TRANSFORMER_ROWS = 100_000


def export(
    source: PathLike,
    destination: PathLike,
    format_name: str,
    *,
    subset: str,
    seed: int,
    shard_rows: int,
    on_progress: Callable[[float], None],
) -> list[str]:
    """Returns lines that say what was written."""
    check_positive(shard_rows=shard_rows)
    if shard_rows > MAX_ROWS:
        raise UserError(f"--shard_rows must be at most {MAX_ROWS:,}.")
    if format_name == "compact" and subset != "all":
        raise UserError(
            "A compact export holds whole runs, since some games remember earlier episodes. Drop --subset."
        )
    final = full_path(destination)
    runs = read_runs(source)
    if format_name == "minari":
        name = dataset_id(final)
        data = open_runs(runs).subset(subset, seed)
        with staged_folder(final, [folder.root for folder, _ in runs]) as staging:
            export_minari(data, staging, name, on_progress)
        return [f"Wrote {final}: {_size(data)}, in {data.num_episodes:,} episodes"]

    lines, smallest = [], shard_rows
    with staged_folder(final, [folder.root for folder, _ in runs]) as staging:
        for number, run in enumerate(runs):

            def show(share: float, done: int = number) -> None:
                on_progress((done + share) / len(runs))

            place = run[0].root.relative_to(named_folder(source))
            (staging / place).mkdir(parents=True, exist_ok=True)
            if format_name == "compact":
                _export_compact(run, RunFolder(staging / place), show)
                lines.append(
                    f"Wrote {final / place}: {run[1].num_steps:,} steps, without frames. "
                    "`batch-rl rebuild` restores them."
                )
                continue
            data = open_runs([run]).subset(subset, seed)
            parts = _d4rl_parts(data, subset) if format_name == "d4rl_atari" else [(None, data)]
            free = 0
            for first, part in parts:
                written = export_2019(part, staging / place, shard_rows, first and max(first, free), show)
                free = written.numbers.stop
                lines.append(f"Wrote {final / place}: {_size(part)}, in {_shards(written, shard_rows)}")
                smallest = min(smallest, written.capacity)
    if format_name == "dqn_replay" and smallest < _DECISION_TRANSFORMER_ROWS:
        lines.append(
            f"Note: Decision Transformer cannot read shards of fewer than {_DECISION_TRANSFORMER_ROWS:,} rows."
        )
    return lines


def _size(data: Dataset) -> str:
    return f"{data.num_steps:,} steps with a mean return of {data.returns.mean():,.1f}"


def _shards(written: Exported, shard_rows: int) -> str:
    names = numbered("shard", written.numbers)
    if written.capacity < shard_rows:
        return f"{names}, of only {written.rows:,} rows, which tools that expect {shard_rows:,} will refuse"
    spare = -written.rows % shard_rows
    return f"{names}, of {shard_rows:,} rows" + f". The last {spare:,} rows repeat earlier ones" * bool(spare)


def _d4rl_parts(data: Dataset, subset: str) -> Sequence[tuple[int | None, Dataset]]:
    """The data, under the numbers of the folders in which d4rl-atari looks for that stage of a run."""
    index = step_index(data)
    rows, rule = index.selection, "".join(subset.lower().split()).partition("+")[0]
    if rule in _D4RL_FOLDERS:
        return [(_D4RL_FOLDERS[rule], data)]
    if index.runs[0][1].agent != "imported":
        stage = rule.startswith(("million:", "shards:"))
        return [(round((rows.stream_row[0] + rows.start[0]) / 1_000_000) if stage else 0, data)]
    # Imported shards have their 2019 numbers. Each unbroken series of them is a stream of its own.
    infos = [shard.info for shard in index.shards]
    left_out = np.cumsum([0, *(b.first_row - a.first_row - a.rows for a, b in itertools.pairwise(infos))])
    series = (rows.take(left_out[rows.shard] == gap) for gap in np.unique(left_out[rows.shard]))
    return [(int(part.shard_index[0]), Dataset(index.narrowed(part))) for part in series]


def _export_compact(run: Run, target: RunFolder, on_progress: Callable[[float], None]) -> None:
    folder, manifest = run
    if "start_state" in manifest.missing:
        raise UserError(
            f"{folder.root} has no emulator states, so its frames could never be rebuilt. Use another format."
        )
    target.replay_logs.mkdir()
    target.meta.mkdir()
    for done, info in enumerate(manifest.shards):
        shard = Shard(folder, manifest, info)  # Read before it is copied, so that damage is not published.
        for field in SHARD_FIELDS[1:]:
            shard.read_array(field)
            shutil.copyfile(folder.shard_file(field, info.index), target.shard_file(field, info.index))
        shard.read_sidecar(*(name for name in info.checksums if name not in SHARD_FIELDS))
        shutil.copyfile(folder.sidecar(info.index), target.sidecar(info.index))
        on_progress((done + 1) / len(manifest.shards))
    for path in (folder.config, folder.metrics):
        if path.exists():
            shutil.copyfile(path, target.root / path.name)
    write_manifest(target, manifest, spare=True)
    target.staging.rmdir()
