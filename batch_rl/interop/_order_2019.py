"""Puts the rows of shards in the 2019 layout in time order, and says which shards continue each other."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batch_rl.errors import UserError
from batch_rl.interop._files_2019 import FIRST_SHARD_MARK, Scan, frame_chunks
from batch_rl.interop._loggers_2019 import (
    are_snapshots,
    continued_shards,
    is_2019_log,
    neighbours,
    rows_before_stale,
)
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array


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


class Source(NamedTuple):
    description: str
    shards: list[OrderedShard]


def put_in_order(scans: Sequence[Scan], *, exported: bool) -> Source:
    """Finds the real rows of each shard. `exported` says that `batch-rl export` wrote them."""
    log = "a log of every step"
    if exported:
        return Source(log, list(_of_export(scans)))
    if is_2019_log(scans):
        return Source(log, list(_of_2019_log(scans)))
    if are_snapshots(scans):
        return Source("snapshots of one buffer, each row taken once", list(_of_snapshots(scans)))
    shards = list(_of_ordered_rows(scans))
    if len(shards) == 1 or any(shard.continues for shard in shards):
        return Source(log, shards)
    return Source("separate shards: nothing shows that they meet, so no episode is joined", shards)


def _first_row(scan: Scan, before: OrderedShard | None) -> int:
    """Places a shard in the run's stream. Shards need not be of one length: those of our own runs are not."""
    if before is None:
        return scan.number * scan.rows
    is_next = before.scan.number == scan.number - 1
    return before.end_row if is_next else max(scan.number * scan.rows, before.end_row + 1)


def _of_export(scans: Sequence[Scan]) -> Iterator[OrderedShard]:
    shard = None
    for previous, scan in neighbours(scans):
        begins = scan.number == 0 or (scan.folder / FIRST_SHARD_MARK).exists()
        continues = previous is not None and previous.count == previous.rows and not begins
        first_row = _first_row(scan, shard if continues else None)
        shard = OrderedShard(scan, first_row, (range(min(scan.count or 0, scan.rows)),), continues, begins)
        yield shard


def _of_2019_log(scans: Sequence[Scan]) -> Iterator[OrderedShard]:
    for previous, scan in neighbours(scans):
        count, leads = scan.rows - 1, scan.number > 0
        if scan is scans[-1]:
            count = min(count, scan.count or rows_before_stale(scans) or count)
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
    continued, shard = continued_shards(scans), None
    for scan in scans:
        count = min(scan.rows, scan.count or (scan is scans[-1] and rows_before_stale(scans)) or scan.rows)
        steps = scan.rows - scan.padding * int(scan.terminal.sum())
        if (
            scan.is_whole and count >= steps and not scan.terminal[count - 1]
        ):  # The count left out the padding.
            count = scan.rows
        shard = OrderedShard(
            scan, _first_row(scan, shard), (range(count),), scan.number in continued, scan.begins
        )
        yield shard
