"""Parses subsets such as "top:5%", for both `Dataset.subset` and `--subset`, and selects their steps."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from batch_rl.errors import UserError
from batch_rl.sampling.index import Ranges
from batch_rl.sampling.shards import Shards
from batch_rl.system.arrays import Array

_MILLION = 1_000_000
# Where each of d4rl-atari's datasets starts, in fiftieths of a run. Each is one fiftieth long, so in the 2019 data
# they are shard 1, shard 10 and the last million rows.
STRETCHES = {"mixed": 1, "medium": 10, "expert": 49}
_SPELLINGS = "10%, paper:1%, first:20%, last:10%, top:5%, shards:0-9, million:3, mixed, medium, expert or all"


class Selection(NamedTuple):
    """The selected steps, in the order of the data.

    Each array has an entry per range of consecutive steps in one episode. Most ranges are whole episodes.
    """

    run: Array
    shard: Array  # Position in the dataset's list of shards.
    shard_index: Array  # The number in the shard's file names.
    episode: Array  # Within the shard.
    start: Array  # The first step selected.
    stop: Array
    stream_row: Array  # The row of the episode's step 0, if its run's shards were joined end to end.
    raw_return: Array

    @property
    def steps(self) -> Array:
        return self.stop - self.start

    def take(self, rows: Array) -> "Selection":
        return Selection(*(column[rows] for column in self))

    def ranges(self, game: int = 0, first_shard: int = 0) -> Ranges:
        """Returns these steps for an index, in which they belong to `game` and their shards begin at `first_shard`."""
        columns = np.full(len(self.run), game), self.shard + first_shard, self.episode, self.start, self.stop
        return Ranges(*(column.astype(np.int32) for column in columns))


Select = Callable[[Selection, np.random.Generator], Selection]


class Rule(NamedTuple):
    """One part of a subset, such as the "top:10%" of "last:50%+top:10%"."""

    text: str
    select: Select


def concatenate(parts: Sequence[Selection]) -> Selection:
    return Selection(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))


def all_episodes(shards: Shards) -> Selection:
    parts = []
    for position, info in enumerate(shards.infos):
        table, zeros = shards.open(position).table, np.zeros(info.episodes, np.int32)
        parts.append(
            Selection(
                run=zeros + shards.run_of.item(position),
                shard=zeros + position,
                shard_index=zeros + info.index,
                episode=np.arange(info.episodes, dtype=np.int32),
                start=zeros,
                stop=table.length,
                stream_row=info.first_row + table.first_row,
                raw_return=table.raw_return,
            )
        )
    return concatenate(parts)


def parse_subset(text: str) -> list[Rule]:
    """Returns the rules that `text` names, to be applied in order. "a+b" is subset b of subset a."""
    if not isinstance(text, str):
        raise UserError(f"A subset is text such as '10%', not {text!r}.")
    parts = "".join(text.lower().split()).split("+")
    return [Rule(part, _parse_rule(part)) for part in parts if part != "all"]


def _parse_rule(text: str) -> Select:
    if text in STRETCHES:
        low = Fraction(STRETCHES[text], 50)
        return _per_run(lambda rows, _: _stretch(rows, low, low + Fraction(1, 50)))
    if match := re.fullmatch(r"(shards|million):(\d{1,9})(?:-(\d{1,9}))?", text):
        first, last = int(match[2]), int(match[3] or match[2])
        if match[1] == "shards":
            return lambda rows, _: _shards(rows, first, last)
        return lambda rows, _: _cut(rows, first * _MILLION, (last + 1) * _MILLION)
    match = re.fullmatch(r"(?:(paper|first|last|top):)?(\d{1,9}\.?\d{0,9}|\.\d{1,9})%", text)
    if not match:
        raise UserError(f"Unknown subset '{text}'. Use one such as {_SPELLINGS}.")
    share = Fraction(match[2]) / 100
    if not 0 < share <= 1:
        raise UserError(f"The subset '{text}' needs a share above 0% and at most 100%.")
    rules: dict[str | None, Select] = {
        None: _per_run(lambda rows, rng: _leading(rows, rng.permutation(len(rows.run)), share)),
        "top": lambda rows, _: _leading(rows, np.argsort(-rows.raw_return, kind="stable"), share),
        "first": _per_run(lambda rows, _: _stretch(rows, Fraction(0), share)),
        "last": _per_run(lambda rows, _: _stretch(rows, 1 - share, Fraction(1))),
        "paper": lambda rows, _: _heads_of_millions(rows, round(share * _MILLION)),
    }
    return rules[match[1]]


def _per_run(rule: Select) -> Select:
    return lambda rows, rng: concatenate([rule(rows.take(rows.run == r), rng) for r in np.unique(rows.run)])


def _leading(rows: Selection, order: Array, share: Fraction) -> Selection:
    """Selects whole episodes in `order`, until they hold `share` of the steps."""
    steps = rows.steps[order]
    return rows.take(np.sort(order[np.cumsum(steps) - steps < float(share * int(steps.sum()))]))


def _stretch(rows: Selection, low: Fraction, high: Fraction) -> Selection:
    """Selects the whole episodes that have a step between the fractions `low` and `high` of all the steps."""
    ends = np.cumsum(rows.steps)
    total = int(ends[-1])
    return rows.take((ends > float(low * total)) & (ends - rows.steps < float(high * total)))


def _shards(rows: Selection, first: int, last: int) -> Selection:
    for run in np.unique(rows.run):
        present = np.unique(rows.shard_index[rows.run == run])
        for index in (first, last):
            if index not in present:
                raise UserError(f"There is no shard {index}: a run has shards {present[0]}-{present[-1]}.")
    return rows.take((rows.shard_index >= first) & (rows.shard_index <= last))


def _cut(rows: Selection, first_row: int, stop_row: int) -> Selection:
    """Selects exactly the steps from `first_row` up to `stop_row` of each run, even if that cuts an episode."""
    start = np.maximum(rows.start, first_row - rows.stream_row)
    stop = np.minimum(rows.stop, stop_row - rows.stream_row)
    return rows._replace(start=start, stop=stop).take(start < stop)


def _heads_of_millions(rows: Selection, count: int) -> Selection:
    """Selects the first `count` rows of every million in each run, as the subset "paper:" does."""
    firsts, lasts = ((rows.stream_row + step) // _MILLION for step in (rows.start, rows.stop - 1))
    spans = set(zip(firsts.tolist(), lasts.tolist(), strict=True))
    millions = sorted({million for first, last in spans for million in range(first, last + 1)})
    heads = concatenate([_cut(rows, million * _MILLION, million * _MILLION + count) for million in millions])
    return heads.take(np.argsort(heads.run, kind="stable"))
