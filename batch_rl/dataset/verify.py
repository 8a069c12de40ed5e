"""Checks a shard's files against the manifest and the format's invariants."""

import contextlib
from collections.abc import Iterator

import numpy as np

from batch_rl.dataset.compression import crc32
from batch_rl.dataset.episode import BLOCK_ROWS, count_blocks
from batch_rl.dataset.files import damaged
from batch_rl.dataset.layout import SHARD_FIELDS
from batch_rl.dataset.shard import Shard
from batch_rl.dataset.shard_writer import frames_header, invalid_range
from batch_rl.errors import UserError
from batch_rl.system.arrays import Array


@contextlib.contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """Notes a user error and goes on, so that one pass names every damaged file."""
    try:
        yield
    except UserError as error:
        if str(error) not in problems:
            problems.append(str(error))


def verify_shard(shard: Shard) -> list[str]:
    """A line per problem; none for a sound shard."""
    problems: list[str] = []
    arrays: dict[str, Array] = {}
    for name in SHARD_FIELDS[1:]:
        with collecting(problems):
            arrays[name] = shard.read_array(name)
    with collecting(problems):
        names = [name for name in shard.info.checksums if name not in SHARD_FIELDS]
        arrays.update(zip(names, shard.read_sidecar(*names), strict=True))
    if not problems:
        where = f"Shard {shard.info.index} of {shard.folder.root}"
        problems = [f"{where} breaks the format: {rule}." for rule in _broken_rules(shard, arrays)]
    with collecting(problems):
        verify_frames(shard)
    return problems


def verify_frames(shard: Shard) -> None:
    """Inflates every block of the observation file. Raises if it is not what the manifest lists."""
    spec = shard.spec
    if not shard.frames_path.exists():
        raise damaged(shard.frames_path, FileNotFoundError())
    header = frames_header(spec, shard.info.rows)
    if shard.inflate(0, len(header)) != header:
        raise damaged(shard.frames_path, "its header has the wrong shape or type")
    crc = 0
    for first, length in zip(shard.first_blocks, shard.table.length.tolist(), strict=True):
        rows = length + spec.stack_size - 1
        for index in range(count_blocks(rows)):
            block = shard.inflate(
                first + index, min(BLOCK_ROWS, rows - index * BLOCK_ROWS) * spec._frame_bytes
            )
            padding = max(0, spec.stack_size - 1 - index * BLOCK_ROWS) * spec._frame_bytes
            if padding and np.frombuffer(block, np.uint8)[:padding].any():
                raise damaged(shard.frames_path, "an episode's padding is not blank")
            crc = crc32(block, crc)
    if crc != shard.info.checksums["observation"]:
        raise damaged(shard.frames_path, "its checksum does not match the manifest")


def _broken_rules(shard: Shard, arrays: dict[str, Array]) -> list[str]:
    spec, info, table = shard.spec, shard.info, shard.table
    ends = np.cumsum(table.length + spec.stack_size - 1)
    per_row = ("action", "reward", "terminal", "raw_reward", "action_probability", "stuck_frames")
    if (
        any(arrays[name].shape != (info.rows,) for name in per_row)
        or (len(ends), ends[-1], table.length.sum()) != (info.episodes, info.rows, info.steps)
        or not np.array_equal(table.first_row, ends - table.length)
    ):
        return ["its episodes do not add up to its rows"]
    raw = arrays["raw_reward"]
    returns = np.add.reduceat(raw.astype(np.float64), table.first_row)
    rounding = 1e-6 * np.add.reduceat(np.abs(raw, dtype=np.float64), table.first_row)
    rules = {
        "terminal must mark exactly the last step of each episode": np.array_equal(
            np.flatnonzero(arrays["terminal"]), ends - 1
        ),
        "actions must index the action set": np.isin(arrays["action"], range(spec.num_actions)).all(),
        "rewards must follow from the raw rewards": np.array_equal(
            arrays["reward"], np.clip(raw, -1, 1) if spec.clip_rewards else raw
        ),
        "returns must sum the raw rewards": (np.abs(returns - table.raw_return) <= rounding).all(),
        "add_count must be the number of rows": arrays["add_count"] == info.rows,
        "invalid_range must surround the last row": np.array_equal(
            arrays["invalid_range"], invalid_range(info.rows, spec.stack_size)
        ),
        "no more frames can stick than a step has": arrays["stuck_frames"].max() <= spec.frame_skip,
    }
    return [rule for rule, holds in rules.items() if not holds]
