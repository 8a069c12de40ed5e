"""Works out what kind of logger wrote a folder of shards, since all kinds use the same file names.

- The 2019 logger saved a ring buffer one row before it was full. So the last row of each file is the step before
  its first, and the run's last shard ends in stale rows from the shard before.
- Dopamine's checkpoints are snapshots of one ring buffer, which overlap.
- Other scripts save rows in order. Their shards may continue each other, or may not.

Taking shards for separate ones only drops the episodes that cross them. Joining shards that do not meet makes up an
episode. So every answer here that leads to a join needs evidence.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from batch_rl.errors import UserError
from batch_rl.interop._files_2019 import Scan

_ROWS_IN_2019 = 1_000_000
_LAST_2019_SHARD = 50
# By what factor a frame must be nearer to one place than to the other. The first leads to a join, so it is stricter.
_TO_MOVE, _TO_STAY = 4, 2


def neighbours(scans: Sequence[Scan]) -> list[tuple[Scan | None, Scan]]:
    """Pairs each shard with the one whose number comes just before, or with None if that one is absent."""
    by_number = {scan.number: scan for scan in scans}
    return [(by_number.get(scan.number - 1), scan) for scan in scans]


def is_2019_log(scans: Sequence[Scan]) -> bool:
    if not _are_one_size(scans) or _in_checkpoints(scans):
        return False
    rows, first = scans[0].rows, scans[0]
    if rows == _ROWS_IN_2019 and first.count == (first.number + 1) * rows - 1:
        return _has_2019_counts(scans, rows)
    misplaced = sum(_last_row_is_misplaced(*pair) for pair in neighbours(scans))
    none_crosses = all(scan.begins for scan in scans)
    if none_crosses and (misplaced < 0 or (misplaced == 0 and len(scans) > 1)):
        return False
    if any(scan.count for scan in scans):
        return _has_2019_counts(scans, rows)
    # d4rl-atari and SGI keep no counts.
    if rows_before_stale(scans):
        return not _ends_in_the_shard_before(scans)
    return misplaced >= 0 if rows == _ROWS_IN_2019 else misplaced > 0 and not none_crosses


def _are_one_size(scans: Sequence[Scan]) -> bool:
    return len({scan.rows for scan in scans}) == 1


def _in_checkpoints(scans: Sequence[Scan]) -> bool:
    folder = scans[0].folder
    return folder.name == "checkpoints" or any(folder.glob("sentinel_checkpoint_complete*"))


def _has_2019_counts(scans: Sequence[Scan], capacity: int) -> bool:
    """Whether the counts are the 2019 logger's. It counted on from shard to shard, but for the run's last."""
    return all(
        scan.count == (scan.number + 1) * capacity - 1
        or (scan is scans[-1] and scan.number > 0 and scan.count < capacity)
        for scan in scans
        if scan.count
    )


def _last_row_is_misplaced(previous: Scan | None, scan: Scan) -> int:
    """Returns 1 if a shard's last row fits before its first, -1 if it fits where it is, and 0 if nothing shows."""
    if scan.number == 0 or scan.rows < 2:
        return 0
    if scan.begins != scan.terminal[-1]:  # Padding follows the end of an episode, and nothing else.
        return -1
    own, last = scan.last_frames.astype(np.int32)
    others = [scan.first_frame, *(previous.last_frames[:1] if previous else ())]
    distances = [np.abs(last - frame).sum() for frame in others if frame.any()]
    if not (distances and own.any() and last.any()):
        return 0
    step = np.abs(last - own).sum()
    return int(_TO_MOVE * max(distances) < step) - int(_TO_STAY * step < min(distances))


def rows_before_stale(scans: Sequence[Scan]) -> int | None:
    """Returns how many rows of the last shard are new, if the rest are left over from the shard before."""
    previous, scan = neighbours(scans)[-1]
    count = scan.count or _first_unpadded_row(scan)
    if count >= scan.rows - 1:
        return None
    if not previous:
        return count if scan.number == _LAST_2019_SHARD else None
    stale = slice(count, -1)
    repeats = np.array_equal(previous.last_frames[0], scan.last_frames[0]) and all(
        np.array_equal(previous.column(field)[stale], scan.column(field)[stale])
        for field in ("action", "terminal")
    )
    return count if repeats else None


def _first_unpadded_row(scan: Scan) -> int:
    """Returns the first row that follows an episode's end and is no padding, or else the last row."""
    for row in (np.flatnonzero(scan.terminal[:-1]) + 1).tolist():
        if not scan.blank[row : min(row + scan.padding, scan.rows - 1)].all():
            return int(row)
    return scan.rows - 1


def _ends_in_the_shard_before(scans: Sequence[Scan]) -> bool:
    """Whether the last shard's stale rows include its very last. Then one buffer wrote all, with no row misplaced."""
    previous, scan = neighbours(scans)[-1]
    return bool(
        previous and rows_before_stale(scans) and np.array_equal(previous.last_frames, scan.last_frames)
    )


def are_snapshots(scans: Sequence[Scan]) -> bool:
    """Whether the shards are snapshots of one ring buffer. Raises UserError if their counts make no sense."""
    rows, counted = scans[0].rows, [(scan, scan.count) for scan in scans if scan.count]
    if (
        not _are_one_size(scans)
        or not any(count % rows for _, count in counted)
        or _were_cut_from_2019(scans)
    ):
        return False
    added = [after - before for (_, before), (_, after) in itertools.pairwise(counted)]
    if len(counted) == len(scans) and min(added, default=0) >= 0:
        if _in_checkpoints(scans):
            return True
        can_wrap = all(count <= rows or scan.is_whole or not scan.begins for scan, count in counted)
        # Dopamine saves when an episode has ended. Others that overlap can be compared, which the caller does.
        after_episodes = all(scan.terminal[(count - 1) % rows] for scan, count in counted)
        overlap = (
            min(added, default=rows) < rows
            and not all(scan.is_whole for scan in scans)
            and not any(scan.blank[(count - 1) % rows] for scan, count in counted)
        )
        if all(added) and can_wrap and (after_episodes or overlap):
            return True
    # A shard that neither begins an episode nor was saved full may have its newest and oldest rows side by side.
    if _in_checkpoints(scans) or any(
        count % rows and not scan.begins and not (scan is scans[-1] and count < rows)
        for scan, count in counted
    ):
        listed = ", ".join(str(count) for _, count in counted[:6])
        raise UserError(
            f"The counts of rows in {scans[0].folder} are {listed}, in files of {rows:,} rows. They fit neither a "
            "log of every step, nor snapshots of one buffer that wrapped. Import the files of one run at a time. If "
            "each shard's rows are in order, move the add_count files away."
        )
    return False


def _were_cut_from_2019(scans: Sequence[Scan]) -> bool:
    """Whether the counts are those of a 2019 log, and the files now have fewer rows."""
    first = scans[0]
    capacity, rest = divmod((first.count or 0) + 1, first.number + 1)
    is_known = capacity == _ROWS_IN_2019 or len(scans) > 2  # Fewer counts could fit some size by chance.
    return not rest and capacity > first.rows and is_known and _has_2019_counts(scans, capacity)


def continued_shards(scans: Sequence[Scan]) -> set[int]:
    """Of shards whose rows are in order, returns the numbers of those shown to begin where the one before ends."""
    if scans[0].count == scans[0].rows and scans[0].number == 0 and not scans[0].begins:
        return set()  # A run begins with an episode, so these counts are not of a run's rows.
    one_buffer = _are_one_size(scans) and _ends_in_the_shard_before(scans)
    return {
        scan.number
        for previous, scan in neighbours(scans)
        if previous and (one_buffer or _counts_on(previous, scan)) and scan.begins == previous.terminal[-1]
    }


def _counts_on(previous: Scan, scan: Scan) -> bool:
    before = previous.count or 0
    return before >= previous.rows and scan.count == before + scan.rows
