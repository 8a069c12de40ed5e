"""Refuses a subset whose name would be untrue of the data.

"paper:1%" promises a hundredth of the steps, "million:3" a million rows, and "mixed", "medium" and "expert" levels of
play. Each selects by position in the run, which keeps that promise only in a run like those of the 2019 dataset.
"""

import re
from collections.abc import Sequence

import numpy as np

from batch_rl.dataset.subsets import STRETCHES, Selection
from batch_rl.errors import UserError
from batch_rl.storage.manifest import Run
from batch_rl.storage.provenance import Original, Player
from batch_rl.system.arrays import Array

_SHARDS_IN_2019 = 50  # The number of complete shards in a run of the 2019 dataset.
_MILLION = 1_000_000
# How much of its share "paper:" may take. An import lacks the episode that a shard begins in, so it can fall short.
_LEAST_SHARE, _MOST_SHARE = 0.5, 1.25
# A run of this many rows is as long as those of 2019, whose stages have their names however the agent fared.
_FULL_LENGTH = 49 * _MILLION
# How far a stretch of a subset may lie from that of the whole run, as a share of the run.
_PLACE_SLACK = 0.05
_FEW_EPISODES = 10  # A run's start is judged by at least this many, if it has twice as many.
_BY_POSITION = {"mixed": "first:4%+last:50%", "medium": "first:22%+last:9%", "expert": "last:2%"}
_D4RL_SHARDS = {"mixed": 1, "medium": 10, "expert": 50}


def check_share(name: str, runs: Sequence[Run], before: Selection, after: Selection) -> None:
    """Checks that "paper:N%", which selected `after` from `before`, took about N% of each run's steps."""
    percent = name.removeprefix("paper:")
    had, kept = (np.bincount(rows.run, rows.steps, len(runs)) for rows in (before, after))
    for number in np.flatnonzero(had).tolist():
        taken = 100 * kept[number] / had[number]
        if not _LEAST_SHARE <= taken / float(percent[:-1]) <= _MOST_SHARE:
            raise UserError(
                f"The subset '{name}' would be {taken:.3g}% of these {had[number]:,.0f} steps of "
                f"{runs[number][0].root}. It takes the start of every million rows, so it needs millions. For "
                f"{percent} of the data, use the subset '{percent}'."
            )


def check_millions(name: str, runs: Sequence[Run], before: Selection) -> None:
    """Checks that each run reaches into every million rows that "million:A-B" names.

    Its last million may be partial, as 2019's shard 50 is, unless that is all there is.
    """
    named = [int(number) for number in name.removeprefix("million:").split("-")]
    for folder, manifest in (runs[number] for number in np.unique(before.run).tolist()):
        first, end = manifest.shards[0].first_row, manifest.num_rows
        if end < _MILLION / _MOST_SHARE or named[-1] * _MILLION >= end or (named[0] + 1) * _MILLION <= first:
            raise UserError(
                f"The subset '{name}' counts in millions of rows, and {folder.root} has only rows {first:,} to "
                f"{end - 1:,}. Use a share such as '1%' or 'first:20%', or name shards, as in "
                f"'shards:{manifest.shards[0].index}'."
            )


def check_stretch(
    name: str, runs: Sequence[Run], whole: Selection, before: Selection, after: Selection
) -> None:
    """Checks that "mixed", "medium" or "expert", which selected `after` from `before`, is that stage of each run.

    `whole` is every episode of `runs`.
    """
    for number in np.unique(before.run):
        own_whole, own_before, own_after = (rows.take(rows.run == number) for rows in (whole, before, after))
        _check_history(name, runs[number])
        _check_place(name, own_whole, own_before, own_after)
        if runs[number][1].num_rows < _FULL_LENGTH:
            _check_skill(name, runs[number], own_whole, own_after)


def _check_history(name: str, run: Run) -> None:
    """Checks that the run is all that one learning agent played."""
    folder, manifest = run
    if sum(isinstance(parent, Player) for parent in manifest.parents) > 1:
        raise _of_equal_skill(name, f"saved policies played {folder.root} after their training")
    if manifest.has_fixed_policy or manifest.agent == "random":  # Derived data has no settings.
        raise _of_equal_skill(name, f"one fixed policy played all of {folder.root}")
    # Only the 2019 data lacks a ROM hash.
    from_2019 = manifest.environment.kind == "atari" and manifest.environment.rom_md5 is None
    planned = _SHARDS_IN_2019 if from_2019 else manifest.planned_iterations or 0
    finished = manifest.shards[-1].index + 1
    derived_from = original.subset if (original := manifest.parent(Original)) else "all"
    if manifest.num_rows > sum(shard.rows for shard in manifest.shards):
        cause = "has only some of its shards"
    elif finished < planned:
        cause = f"has only {finished} of its {planned} shards"
    elif not re.fullmatch(r"all|[\d.]+%", derived_from):  # Random episodes span the run.
        cause = f"was derived from the subset '{derived_from}'"
    else:
        return
    in_2019 = f" In the 2019 data, '{name}' is 'shards:{_D4RL_SHARDS[name]}'." if from_2019 else ""
    raise UserError(
        f"The subset '{name}' is a stretch of a whole run, and {folder.root} {cause}. For that stretch of what "
        f"there is, use '{_BY_POSITION[name]}'.{in_2019}"
    )


def _check_place(name: str, whole: Selection, before: Selection, after: Selection) -> None:
    """Checks that an earlier subset, as in "first:10%+expert", has not moved the stretch."""
    if before.steps.sum() == whole.steps.sum():
        return
    place = np.median(after.stream_row) / (whole.stream_row[-1] + whole.stop[-1])
    if abs(place - (STRETCHES[name] + 0.5) / 50) > _PLACE_SLACK:
        raise UserError(
            f"The subset '{name}' is a stretch of a whole run, and here it would be taken of a part. Put it first, "
            f"as in '{name}+10%'. For that stretch of the part, use '{_BY_POSITION[name]}'."
        )


def _check_skill(name: str, run: Run, whole: Selection, after: Selection) -> None:
    """Checks that the agent learned: its later play must beat its start by more than the start's own spread."""
    returns = whole.raw_return
    in_first_twentieth = int(np.sum(np.cumsum(whole.steps) - whole.steps < whole.steps.sum() / 20))
    start = returns[: max(in_first_twentieth, min(_FEW_EPISODES, len(returns) // 2))]
    later = after.raw_return.mean() if name == "expert" else _best_tenth(returns)
    if later <= start.mean() + start.std():
        part = "end" if name == "expert" else "best tenth"
        raise _of_equal_skill(
            name,
            f"{run[0].root} has a mean return of {later:,.1f} in its {part}, against {start.mean():,.1f} at its start",
        )


def _best_tenth(returns: Array) -> float:
    return max(float(part.mean()) for part in np.array_split(returns, min(10, len(returns))))


def _of_equal_skill(name: str, cause: str) -> UserError:
    return UserError(
        f"The subset '{name}' is a stage in an agent's learning, but {cause}. Use a random share such as '1%', "
        f"the best episodes with 'top:2%', or the same stretch with '{_BY_POSITION[name]}'."
    )
