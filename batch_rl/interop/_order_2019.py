"""Puts the rows of shards in the 2019 layout in time order, and says which shards continue each other.

Several kinds of logger use the same file names, so the rows and counts must show which kind it was.

- The 2019 logger saved a ring buffer one row before it was full. So the last row of each file is the step before
  its first, and the run's last shard ends in stale rows from the shard before.
- Dopamine's checkpoints are snapshots of one ring buffer, which overlap.
- Other scripts save rows in order. Their shards may continue each other, or may not.

Taking shards for separate ones only drops the episodes that cross them. Joining shards that do not meet makes up an
episode. So every answer here that leads to a join needs evidence.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from batch_rl.errors import UserError
from batch_rl.interop._files_2019 import FIRST_SHARD_MARK, Scan, frame_chunks
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array

_ROWS_IN_2019 = 1_000_000
_LAST_2019_SHARD = 50
# By what factor a frame must be nearer to one place than to the other. The first leads to a join, so it is stricter.
_TO_MOVE, _TO_STAY = 4, 2


@dataclass(frozen=True)
class OrderedShard:
    """The real rows of a shard, in time order, without any leftovers from earlier shards."""

    scan: Scan
    first_row: int  # In the whole run's stream.
    spans: tuple[range, ...]  # Of rows in the files. There are two where a snapshot wraps around their end.
    continues: bool  # Whether the first row is known to follow the last row of the shard before.
    begins: bool  # Whether the first row is known to begin an episode.
    leads: bool = False  # Whether the files' last row comes before the spans, as in most shards of 2019.

    def __len__(self) -> int:
        return self.leads + sum(map(len, self.spans))

    @property
    def end_row(self) -> int:
        return self.first_row + len(self)

    def file_rows(self) -> Array:
        lead = range(self.scan.rows - self.leads, self.scan.rows)
        return np.concatenate([np.arange(span.start, span.stop) for span in (lead, *self.spans)])

    def frames(self, spec: EnvironmentSpec) -> Iterator[Array]:
        if self.leads:
            yield self.scan.last_frames[-1]
        for span in self.spans:
            chunks = frame_chunks(self.scan.files["observation"], spec, self.scan.rows)
            yield from itertools.islice(itertools.chain.from_iterable(chunks), span.start, span.stop)


def put_in_order(scans: Sequence[Scan], *, exported: bool) -> tuple[str, list[OrderedShard]]:
    """Returns the kind of source in words, and each shard's real rows. `exported` shards are `batch-rl export`'s."""
    log = "a log of every step"
    if exported:
        return log, list(_of_export(scans))
    if _is_2019_log(scans):
        return log, list(_of_2019_log(scans))
    if _are_snapshots(scans):
        return "snapshots of one buffer, each row taken once", list(_of_snapshots(scans))
    shards = list(_of_ordered_rows(scans))
    if len(shards) == 1 or any(shard.continues for shard in shards):
        return log, shards
    return "separate shards: nothing shows that they meet, so no episode is joined", shards


def _first_row(scan: Scan, before: OrderedShard | None) -> int:
    """Places a shard in the run's stream. Shards need not be of one length: those of our own runs are not."""
    if before is None:
        return scan.number * scan.rows
    is_next = before.scan.number == scan.number - 1
    return before.end_row if is_next else max(scan.number * scan.rows, before.end_row + 1)


def _of_export(scans: Sequence[Scan]) -> Iterator[OrderedShard]:
    shard = None
    for previous, scan in _neighbours(scans):
        begins = scan.number == 0 or (scan.folder / FIRST_SHARD_MARK).exists()
        continues = previous is not None and previous.count == previous.rows and not begins
        first_row = _first_row(scan, shard if continues else None)
        shard = OrderedShard(scan, first_row, (range(min(scan.count or 0, scan.rows)),), continues, begins)
        yield shard


def _of_2019_log(scans: Sequence[Scan]) -> Iterator[OrderedShard]:
    for previous, scan in _neighbours(scans):
        count, leads = scan.rows - 1, scan.number > 0
        if scan is scans[-1]:
            count = min(count, scan.count or _rows_before_stale(scans) or count)
        first_row = scan.number * scan.rows - leads
        yield OrderedShard(scan, first_row, (range(count),), previous is not None, not leads, leads)


def _of_snapshots(scans: Sequence[Scan]) -> Iterator[OrderedShard]:
    """Takes the rows that were added since the snapshot before, as far as the buffer still has them."""
    for previous, scan in itertools.pairwise([None, *scans]):
        assert scan and scan.count
        rows, added, seen = scan.rows, scan.count, (previous and previous.count) or 0
        if previous:
            _check_overlap(previous, scan, np.arange(max(0, added - rows), seen) % rows)
        first = max(seen, added - rows)
        start, stop = first % rows, first % rows + added - first
        spans = range(start, min(stop, rows)), range(max(0, stop - rows))
        yield OrderedShard(scan, first, spans, 0 < first == seen, first == 0)


def _check_overlap(previous: Scan, scan: Scan, shared: Array) -> None:
    for field in ("action", "terminal"):
        if not np.array_equal(previous.column(field)[shared], scan.column(field)[shared]):
            raise UserError(
                f"Suffixes {previous.number} and {scan.number} in {scan.folder} have the counts of snapshots "
                "of one buffer, but disagree where they overlap. Import the files of one run at a time."
            )


def _of_ordered_rows(scans: Sequence[Scan]) -> Iterator[OrderedShard]:
    continued, shard = _continued_shards(scans), None
    for scan in scans:
        count = min(scan.rows, scan.count or (scan is scans[-1] and _rows_before_stale(scans)) or scan.rows)
        steps = scan.rows - scan.padding * int(scan.terminal.sum())
        if scan.is_whole and count >= steps and not scan.terminal[count - 1]:
            count = scan.rows  # The count left out the padding.
        continues = scan.number in continued
        shard = OrderedShard(scan, _first_row(scan, shard), (range(count),), continues, scan.begins)
        yield shard


def _neighbours(scans: Sequence[Scan]) -> list[tuple[Scan | None, Scan]]:
    """Pairs each shard with the one whose number comes just before, or with None if that one is absent."""
    by_number = {scan.number: scan for scan in scans}
    return [(by_number.get(scan.number - 1), scan) for scan in scans]


def _is_2019_log(scans: Sequence[Scan]) -> bool:
    if not _are_one_size(scans) or _in_checkpoints(scans):
        return False
    rows, first = scans[0].rows, scans[0]
    if rows == _ROWS_IN_2019 and first.count == (first.number + 1) * rows - 1:
        return _has_2019_counts(scans, rows)
    misplaced = sum(_last_row_is_misplaced(*pair) for pair in _neighbours(scans))
    none_crosses = all(scan.begins for scan in scans)
    if none_crosses and (misplaced < 0 or (misplaced == 0 and len(scans) > 1)):
        return False
    if any(scan.count for scan in scans):
        return _has_2019_counts(scans, rows)
    # d4rl-atari and SGI keep no counts.
    if _rows_before_stale(scans):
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


def _rows_before_stale(scans: Sequence[Scan]) -> int | None:
    """Returns how many rows of the last shard are new, if the rest are left over from the shard before."""
    previous, scan = _neighbours(scans)[-1]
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
    previous, scan = _neighbours(scans)[-1]
    return bool(
        previous and _rows_before_stale(scans) and np.array_equal(previous.last_frames, scan.last_frames)
    )


def _are_snapshots(scans: Sequence[Scan]) -> bool:
    """Whether the shards are snapshots of one ring buffer. Raises UserError if their counts make no sense."""
    rows, counted = scans[0].rows, [(scan, scan.count) for scan in scans if scan.count]
    if not _are_one_size(scans) or all(count % rows == 0 for _, count in counted) or _were_cut(scans):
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


def _were_cut(scans: Sequence[Scan]) -> bool:
    """Whether the counts are those of a 2019 log, and the files now have fewer rows."""
    first = scans[0]
    capacity, rest = divmod((first.count or 0) + 1, first.number + 1)
    is_known = capacity == _ROWS_IN_2019 or len(scans) > 2  # Fewer counts could fit some size by chance.
    return not rest and capacity > first.rows and is_known and _has_2019_counts(scans, capacity)


def _continued_shards(scans: Sequence[Scan]) -> set[int]:
    """Of shards whose rows are in order, returns the numbers of those shown to begin where the one before ends."""
    if scans[0].count == scans[0].rows and scans[0].number == 0 and not scans[0].begins:
        return set()  # A run begins with an episode, so these counts are not of a run's rows.
    one_buffer = _are_one_size(scans) and _ends_in_the_shard_before(scans)
    return {
        scan.number
        for previous, scan in _neighbours(scans)
        if previous and (one_buffer or _counts_on(previous, scan)) and scan.begins == previous.terminal[-1]
    }


def _counts_on(previous: Scan, scan: Scan) -> bool:
    before = previous.count or 0
    return before >= previous.rows and scan.count == before + scan.rows
