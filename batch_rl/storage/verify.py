"""Checks a shard's files against the manifest and the format's invariants."""

import contextlib
from collections.abc import Iterator

import numpy as np
from deflate import crc32

from batch_rl.errors import UserError
from batch_rl.frames.blocks import BLOCK_ROWS
from batch_rl.storage.episode import count_blocks
from batch_rl.storage.files import damaged, parsing
from batch_rl.storage.layout import SHARD_FIELDS, RunFolder
from batch_rl.storage.manifest import Manifest, ShardInfo
from batch_rl.storage.npy import archive_names, checksum, read_archive
from batch_rl.storage.shard import MAX_ROWS, Shard, read_shard_array, sidecar_limits
from batch_rl.storage.shard_writer import frames_header, invalid_range
from batch_rl.system.arrays import Array


@contextlib.contextmanager
def collecting(problems: list[UserError]) -> Iterator[None]:
    """Notes a user error and goes on, so that one pass names every damaged file."""
    try:
        yield
    except UserError as error:
        if str(error) not in map(str, problems):
            problems.append(error)


def verify_shard(shard: Shard, *, quick: bool = False) -> list[UserError]:
    """Checks a shard, and returns an error for each problem. The list is empty if the shard is sound.

    A `quick` check finds files that are missing, cut short or from another shard, but does not read the frames or the
    sidecar's large arrays.
    """
    problems: list[UserError] = []
    arrays: dict[str, Array] = {}
    for name in SHARD_FIELDS[1:]:
        with collecting(problems):
            arrays[name] = shard.read_array(name)
    with collecting(problems):
        if not shard.frames_path.exists():
            raise damaged(shard.frames_path, FileNotFoundError())
    with collecting(problems):
        _ = shard.offsets
    if quick:
        return problems
    with collecting(problems):
        arrays |= shard.read_whole_sidecar()
    if not problems:
        where = f"Shard {shard.info.index} of {shard.folder.root}"
        problems = [UserError(f"{where} breaks the format: {rule}.") for rule in _broken_rules(shard, arrays)]
    with collecting(problems):
        verify_frames(shard)
    return problems


def describe_shard(folder: RunFolder, manifest: Manifest, index: int) -> ShardInfo:
    """Rebuilds a shard's entry from its files, as the next entry of `manifest`. Raises if a file is damaged."""
    names = archive_names(sidecar := folder.sidecar(index))
    rows = {name: read_shard_array(folder.shard_file(name, index), MAX_ROWS) for name in SHARD_FIELDS[1:]}
    size = rows["terminal"].size, int(np.count_nonzero(rows["terminal"]))
    arrays = read_archive(sidecar, sidecar_limits(manifest.environment, *size, names))
    with parsing(sidecar):
        del arrays["block_size"]
        info = ShardInfo(
            index=index,
            first_row=manifest.num_rows,
            rows=len(arrays["raw_reward"]),
            steps=int(arrays["episode_length"].sum()),
            episodes=len(arrays["episode_length"]),
            mean_return=float(arrays["episode_return"].mean()),
            checksums={"observation": 0, **{name: checksum(a) for name, a in {**rows, **arrays}.items()}},
        )
        shard = Shard(folder, manifest, info)
        if broken := _broken_rules(shard, {**rows, **arrays}):
            raise ValueError(f"it does not fit the shard's other files: {broken[0]}")
    info.checksums["observation"] = _frames_checksum(shard)
    return info


def verify_frames(shard: Shard) -> None:
    """Inflates every block of the observation file. Raises if it is not what the manifest lists."""
    if _frames_checksum(shard) != shard.info.checksums["observation"]:
        raise damaged(shard.frames_path, "its checksum does not match the manifest")


def _frames_checksum(shard: Shard) -> int:
    spec = shard.spec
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
    return crc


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
        "lives and RAM must have an entry for each frame": all(
            len(arrays[name]) == info.steps + info.episodes for name in ("lives", "ram") if name in arrays
        ),
        "no more frames can stick than a step has": arrays["stuck_frames"].max() <= spec.frame_skip,
    }
    return [rule for rule, holds in rules.items() if not holds]
