"""Checks a shard's files against the manifest and the format's invariants."""

import contextlib
from collections.abc import Iterator

import numpy as np

from batch_rl.errors import UserError
from batch_rl.frames.blocks import BLOCK_ROWS
from batch_rl.storage.compression import crc32
from batch_rl.storage.episode import count_blocks
from batch_rl.storage.files import damaged, parsing
from batch_rl.storage.layout import SHARD_FIELDS, RunFolder
from batch_rl.storage.manifest import Manifest, ShardInfo
from batch_rl.storage.npy import archive_names, read_archive
from batch_rl.storage.shard import MAX_ROWS, Shard, read_shard_array, sidecar_limits
from batch_rl.storage.shard_writer import frames_header, implied_arrays, shard_info
from batch_rl.system.arrays import Array


@contextlib.contextmanager
def collecting(problems: list[UserError]) -> Iterator[None]:
    """Notes a user error and goes on, so that one pass names every damaged file."""
    try:
        yield
    except UserError as error:
        if str(error) not in map(str, problems):
            problems.append(error)


def verify_shard(shard: Shard, *, quick: bool = False, has_frames: bool = True) -> list[UserError]:
    """Checks a shard, and returns an error for each problem. The list is empty if the shard is sound.

    A `quick` check finds files that are missing, cut short or from another shard, but does not read the frames or the
    sidecar's large arrays.
    """
    problems: list[UserError] = []
    arrays: dict[str, Array] = {}
    for name in SHARD_FIELDS[1:]:
        with collecting(problems):
            arrays[name] = shard.read_array(name)
    if has_frames:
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
    if has_frames:
        with collecting(problems):
            verify_frames(shard)
    return problems


def describe_shard(folder: RunFolder, manifest: Manifest, index: int) -> ShardInfo:
    """Rebuilds a shard's entry from its files, as the next entry of `manifest`. Raises if a file is damaged."""
    names = archive_names(sidecar := folder.sidecar(index))
    arrays = {name: read_shard_array(folder.shard_file(name, index), MAX_ROWS) for name in SHARD_FIELDS[1:]}
    size = arrays["terminal"].size, int(np.count_nonzero(arrays["terminal"]))
    arrays |= read_archive(sidecar, sidecar_limits(manifest.environment, *size, names))
    with parsing(sidecar):
        info = shard_info(index, manifest.num_rows, 0, arrays)
        shard = Shard(folder, manifest, info)
        if broken := _broken_rules(shard, arrays):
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
    for episode, rows in enumerate(shard.episode_rows.tolist()):
        for index in range(count_blocks(rows)):
            block = shard.read_block(episode, index)
            padding = max(0, spec.stack_size - 1 - index * BLOCK_ROWS) * spec._frame_bytes
            if padding and np.frombuffer(block, np.uint8)[:padding].any():
                raise damaged(shard.frames_path, "an episode's padding is not blank")
            crc = crc32(block, crc)
    return crc


def _broken_rules(shard: Shard, arrays: dict[str, Array]) -> list[str]:
    spec, info, table = shard.spec, shard.info, shard.table
    ends = np.cumsum(shard.episode_rows)
    per_row = ("action", "reward", "terminal", "raw_reward", "action_probability", "stuck_frames")
    all_fit = ends[-1] == info.rows and all(arrays[name].shape == (info.rows,) for name in per_row)
    if not all_fit or not np.array_equal(table.first_row, ends - table.length):
        return ["its episodes do not add up to its rows"]
    raw = arrays["raw_reward"]
    returns = np.add.reduceat(raw.astype(np.float64), table.first_row)
    rounding = 1e-6 * np.add.reduceat(np.abs(raw, dtype=np.float64), table.first_row)
    per_frame = [len(arrays[name]) for name in ("lives", "ram") if name in arrays]
    rules = {
        "actions must index the action set": np.isin(arrays["action"], range(spec.num_actions)).all(),
        "returns must sum the raw rewards": (np.abs(returns - table.raw_return) <= rounding).all(),
        "lives and RAM must have an entry for each frame": set(per_frame) <= {info.steps + info.episodes},
        "no more frames can stick than a step has": arrays["stuck_frames"].max() <= spec.frame_skip,
    }
    for name, implied in implied_arrays(spec, shard.episode_rows, raw).items():
        rules[f"{name} must follow from the sidecar"] = np.array_equal(arrays[name], implied)
    return [rule for rule, holds in rules.items() if not holds]
