"""Files past a limit are refused, by a message that names it, before they take much memory."""

import contextlib
import dataclasses
import gzip
import os
import struct
import zipfile

import numpy as np
import pytest
from helpers import cli, toy_episode, write_toy

from batch_rl import UserError, open_dataset
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest
from batch_rl.storage.metrics_file import read_metrics
from batch_rl.storage.npy import npy_header, read_archive, write_archive
from batch_rl.storage.records import PastLimit, parse_json
from batch_rl.storage.verify import describe_shard


@pytest.fixture
def run(tmp_path):
    return RunFolder(write_toy(tmp_path / "run", [toy_episode(0, 5)]))


def nested(levels):
    return "[" * levels + "]" * levels


def claim_a_gigabyte(path, name):
    """Sets the inflated size in the directory entry of an archive's member, which is all that a reader may go by."""
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(f"{name}.npy".encode()) - 22, 10**9)
    path.write_bytes(data)
    with zipfile.ZipFile(path) as archive:
        assert archive.getinfo(f"{name}.npy").file_size == 10**9


def test_json_may_have_32_levels():
    assert parse_json(nested(32)) and parse_json(f'"{nested(99)}"') == nested(99)
    with pytest.raises(PastLimit):
        parse_json(nested(33))


@pytest.mark.parametrize(("name", "read"), [("manifest", read_manifest), ("metrics", read_metrics)])
def test_json_that_is_huge_or_deep(run, name, read):
    path = getattr(run, name)
    for levels in (500, 100_000):  # The parser itself takes the first, but a copy of the result would fail.
        path.write_text(f'{{"iteration": 0, "x": {nested(levels)}}}\n')
        with pytest.raises(UserError, match=f"{path.name}.*limit of 32 levels.*batch-rl repair"):
            read(run)
    os.truncate(path, 5 * 10**9)  # It is sparse.
    with pytest.raises(UserError, match=f"{path.name}.*limit of 256 MB"):
        read(run)
    path.unlink()


@pytest.mark.parametrize("command", ["status", "verify"])
def test_a_deep_line_of_metrics_is_named_however_long_it_is(run, command, capsys):
    run.metrics.write_text(f'{{"iteration": 0}}\n{nested(100_000)}\n')
    with contextlib.suppress(UserError):
        assert cli(command, run.root) == 1
    assert "limit of 32 levels" in capsys.readouterr().out


def test_metrics_of_too_many_lines(run):
    run.metrics.write_text("\n" * 1_000_001)
    with pytest.raises(UserError, match="limit of 1,000,000 lines"):
        read_metrics(run)


@pytest.mark.parametrize(
    ("part", "field", "limit"),
    [
        (None, "iterations", 10**6),
        (None, "planned_iterations", 10**6),
        ("shard", "index", 10**6),
        ("shard", "first_row", 10**11),
        *(("shard", field, 10**9) for field in ("rows", "steps", "episodes")),
        ("environment", "stack_size", 10_000),
    ],
)
def test_a_manifest_with_a_trillion(run, part, field, limit):
    manifest, change = read_manifest(run), {field: 10**12}
    if part == "shard":
        change = {"shards": (dataclasses.replace(manifest.shards[0], **change),)}
    elif part:
        change = {"environment": dataclasses.replace(manifest.environment, **change)}
    write_manifest(run, dataclasses.replace(manifest, **change))
    with pytest.raises(UserError, match=rf"manifest\.json.*{field} is above the limit of {limit:,}\)"):
        open_dataset(run.root)
    assert cli("repair", run.root) == 0 and open_dataset(run.root).num_steps == 5


def test_a_manifest_that_counts_more_episodes_than_there_are(run):
    manifest = read_manifest(run)
    shard = dataclasses.replace(manifest.shards[0], episodes=10**9)
    write_manifest(run, dataclasses.replace(manifest, shards=(shard,)))
    with pytest.raises(UserError, match="not those that the manifest counts"):
        open_dataset(run.root)


@pytest.mark.parametrize("name", ["episode_length", "raw_reward", "final_frame", "start_state", "block_size"])
def test_a_sidecar_that_inflates_to_a_gigabyte(run, name, capsys):
    claim_a_gigabyte(run.sidecar(0), name)
    message = f"{name} inflates to 1 GB, above its limit of 4"
    assert cli("verify", run.root) == 1 and message in capsys.readouterr().out
    with pytest.raises(UserError, match=message):
        describe_shard(run, read_manifest(run).until(0), 0)


def test_weights_that_inflate_to_a_gigabyte(tmp_path):
    with (path := tmp_path / "policy.npz").open("wb") as file:
        write_archive(file, {"weights": np.zeros(9)}, compress=True)
    claim_a_gigabyte(path, "weights")
    with pytest.raises(UserError, match="inflates to 1 GB, above its limit of 64 MB"):
        read_archive(path)


@pytest.mark.parametrize(
    ("rows", "message"), [(250_000_000, "to 1 GB, above its limit"), (8, "past the limit")]
)
def test_actions_that_inflate_past_their_shard(run, rows, message):
    run.shard_file("action", 0).write_bytes(gzip.compress(npy_header((rows,), np.int32) + bytes(10**6)))
    with pytest.raises(UserError, match=f"inflates {message}"):
        open_dataset(run.root).episodes[0]
