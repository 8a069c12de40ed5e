"""Exports datasets: chooses the format, and keeps runs apart where the format has runs."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from batch_rl.arguments import check_positive
from batch_rl.console.wording import counted, format_bytes, numbered
from batch_rl.dataset.reader import Dataset, open_runs, step_index
from batch_rl.errors import UserError
from batch_rl.interop._export_2019 import Exported, export_2019
from batch_rl.interop._export_minari import dataset_id, export_minari
from batch_rl.interop._staging import staged_folder
from batch_rl.publish.card import SUBSET_WARNING, subset_of
from batch_rl.publish.compact import export_to_folder, export_to_store, places_of
from batch_rl.publish.stores import FolderStore, WritableStore, open_store
from batch_rl.storage.copies import copy_note, find_copies
from batch_rl.storage.discovery import PathLike, find_data, full_path, named_folder
from batch_rl.storage.manifest import Run
from batch_rl.storage.shard import MAX_ROWS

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
    """Exports the runs under `source` as "dqn_replay", "d4rl_atari" or "minari". Returns a report's lines."""
    check_positive(shard_rows=shard_rows)
    if shard_rows > MAX_ROWS:
        raise UserError(f"--shard_rows must be at most {MAX_ROWS:,}.")
    final = full_path(destination)
    runs, lines = _runs_and_notes(source)
    if format_name == "minari":
        name = dataset_id(final)
        data = open_runs(runs).subset(subset, seed)
        with staged_folder(final, [folder.root for folder, _ in runs]) as staging:
            export_minari(data, staging, name, on_progress)
        return [*lines, f"Wrote {final}: {_size(data)}, in {data.num_episodes:,} episodes"]

    smallest = shard_rows
    with staged_folder(final, [folder.root for folder, _ in runs]) as staging:
        for number, run in enumerate(runs):

            def show(share: float, done: int = number) -> None:
                on_progress((done + share) / len(runs))

            place = run[0].root.relative_to(named_folder(source))
            (staging / place).mkdir(parents=True, exist_ok=True)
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


def publish(
    source: PathLike,
    destination: str,
    *,
    pack: bool,
    options: Mapping[str, object],
    on_progress: Callable[[float], None],
) -> list[str]:
    """Writes a compact export, which is one without frames. Returns lines that say what was written.

    `destination` is a folder, or the address of a store such as `s3://bucket/name`, whose library gets
    `options`.
    """
    runs, notes = _runs_and_notes(source)
    places, store = places_of(runs, named_folder(source)), open_store(destination, options)
    has_card = True
    if isinstance(store, FolderStore):
        with staged_folder(store.root, [folder.root for folder, _ in runs]) as staging:
            published = export_to_folder(places, staging, pack, on_progress)
    elif isinstance(store, WritableStore):
        published, has_card = export_to_store(places, store, on_progress)
    else:
        raise UserError(
            f"{store.name} cannot be written to. Export to a folder, and let the web server serve that."
        )
    steps, size = (
        sum(run.steps for run in published),
        sum(file.size for run in published for file in run.files),
    )
    in_place = "" if published[0].is_packed else ", and `batch-rl rebuild` does so in place"
    return [
        *notes,
        f"Wrote {store.name}: {counted(len(runs), 'run')}, {steps:,} steps, {format_bytes(size)}, without frames. "
        f"`batch-rl pull` fetches and restores them{in_place}.",
        *([f"Note: {SUBSET_WARNING}"] if any(subset_of(manifest) for _, manifest in runs) else []),
        "Its README.md is the dataset card. Add your licence, and how you would like to be cited."
        if has_card
        else "Note: It already had a README.md, which was left as it was. An export to a folder has the dataset card.",
    ]


def _runs_and_notes(source: PathLike) -> tuple[list[Run], list[str]]:
    """Returns the runs to export, and a note on each copy or backup that is left out."""
    runs = find_data(source)
    copies = find_copies(runs, same_scores=False)
    return [run for run in runs if run[0] not in copies], [f"Note: {copy_note(*c)}" for c in copies.items()]


def _size(data: Dataset) -> str:
    return f"{data.num_steps:,} steps with a mean return of {data.returns.mean():,.1f}"


def _shards(written: Exported, shard_rows: int) -> str:
    names = numbered("shard", written.numbers)
    if written.capacity < shard_rows:
        return f"{names}, of only {written.rows:,} rows, which tools that expect {shard_rows:,} will refuse"
    spare = -written.rows % shard_rows
    repeated = f". The last {spare:,} rows repeat earlier ones" if spare else ""
    return f"{names}, of {shard_rows:,} rows{repeated}"


def _d4rl_parts(data: Dataset, subset: str) -> Sequence[tuple[int | None, Dataset]]:
    """Splits the data into parts, each with the number of the folder in which d4rl-atari will look for it."""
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
