"""Selects the fixed data that a run learns from, and makes sure that a resumed run gets the same data."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batch_rl.config.settings import Config
from batch_rl.console.wording import counted
from batch_rl.dataset.reader import Dataset, open_runs, selection_of, take_subset
from batch_rl.errors import UserError
from batch_rl.runs.identity import finished_so_far
from batch_rl.storage.catalogue import catalogue_name
from batch_rl.storage.copies import copy_note, split_copies
from batch_rl.storage.discovery import PathLike, find_runs, named_folder
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Run
from batch_rl.storage.provenance import DataRun, FixedData


class SelectedData(NamedTuple):
    data: Dataset
    record: FixedData  # This and `parents` describe the data, for the run's manifest.
    parents: list[DataRun]
    lines: list[str]  # A summary and notes, to be printed.


def select_data(config: Config, replay_dirs: Sequence[PathLike], folder: RunFolder | None) -> SelectedData:
    """Opens the runs in `replay_dirs`, and takes the config's subset of them.

    If `folder` holds a run that has already begun, only the shards that it began with are used.
    """
    found = find_runs(replay_dirs, with_data=True)
    runs, copies = split_copies(found, same_scores=False)
    lines = []
    earlier = finished_so_far(folder) if folder else None
    recorded = earlier.fixed_data if earlier else None
    parents = earlier.data_runs if earlier else []
    if recorded and not parents:
        lines.append(
            "Note: This run's manifest was rebuilt, so it cannot check that this is the data it began with."
        )
    elif folder and recorded:
        # The run keeps to its record, even if that lists some data twice.
        pinned = pin_runs([*runs, *(run for run in found if run[0] in copies)], parents, folder)
        named = {named_folder(path) for path in replay_dirs}
        if added := named & ({run.root for run, _ in runs} - {run.root for run, _ in pinned}):
            raise UserError(
                f"{folder.root} was begun without {min(added)}. Drop it to resume, or use another base_dir."
            )
        if sum(len(m.shards) for _, m in pinned) < sum(len(m.shards) for _, m in runs):
            lines.append(
                "Note: The data has grown since this run began. It keeps to the shards that it began with."
            )
        runs = pinned
    if not parents:
        lines += [f"Note: {copy_note(copy, original)}" for copy, original in copies.items()]
    whole = open_runs(runs, allow_mixed=config.data.allow_mixed)
    if len(games := {manifest.environment.game for _, manifest in runs}) > 1:
        lines.append(
            f"Note: The data is of {len(games)} games. The agent is evaluated in {whole.environment.game}, the "
            "first, and reports scale its score by that game's episodes alone."
        )
    data = take_subset(whole, config.data.subset, config.runner.seed, check_names=not recorded)
    own = np.array([manifest.environment.game == data.environment.game for _, manifest in runs])
    played = data.returns[own[selection_of(data).run]]
    record = FixedData(
        subset=config.data.subset,
        steps=data.num_steps,
        episodes=data.num_episodes,
        mean_return=float(data.returns.mean()),
        several_games=len(games) > 1,
        played_game_return=float(played.mean()) if len(played) else None,
    )
    summary = [
        f"Data: {data.num_steps:,} of {whole.num_steps:,} steps (subset {config.data.subset}), "
        f"{counted(data.num_episodes, 'episode')}, mean return {record.mean_return:,.1f}, from",
        *(f"  {_shown(path)}" for path in data.runs),
    ]
    return SelectedData(data, record, list(map(_describe, runs)), [*summary, *lines])


def _shown(root: Path) -> str:
    return catalogue_name(root) or str(root)


def _describe(run: Run) -> DataRun:
    folder, manifest = run
    return DataRun(
        checksum=manifest.checksum_of_shards(len(manifest.shards)),
        path=_shown(folder.root),
        agent=manifest.agent,
        seed=manifest.seed,
        shards=len(manifest.shards),
        shard_returns=tuple(shard.mean_return for shard in manifest.shards),
    )


def pin_runs(runs: Sequence[Run], recorded: Sequence[DataRun], folder: RunFolder) -> list[Run]:
    """Returns the runs that a manifest has `recorded`, each cut to the shards that it had at the time.

    Runs are matched by their checksums, so they may have moved. Raises UserError if one is missing.
    """
    pinned = []
    for entry in recorded:
        count = entry.shards
        run = next((run for run in runs if run[1].checksum_of_shards(count) == entry.checksum), None)
        if run is None and any(_shown(data.root) == entry.path for data, _ in runs):
            raise UserError(
                f"{entry.path} no longer holds the {count} shards that {folder.root} was trained on. Restore "
                "them to resume, or use another base_dir."
            )
        if run is None:
            raise UserError(
                f"{folder.root} was trained on the data then at {entry.path}, which --replay_dir does "
                "not hold. Pass it to resume, or use another base_dir."
            )
        pinned.append((run[0], dataclasses.replace(run[1], shards=run[1].shards[:count])))
    return pinned
