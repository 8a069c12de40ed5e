"""Seeded damage to each kind of file that we parse: the result is the right data or an error naming the file."""

import collections
import gzip
import io
import pickle
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
from helpers import cli, flip_byte, toy_episode, train, write_toy

from batch_rl import UserError, open_dataset
from batch_rl.dataset.reader import step_index
from batch_rl.runs import policies, saved
from batch_rl.runs.checkpoints import CheckpointRecord
from batch_rl.runs.policies import PolicyRecord
from batch_rl.storage.npy import npy_header

CASES = 200


def damaged_copies(data, seed):
    rng = np.random.default_rng(seed)
    for case in range(CASES):
        copy = bytearray(data)
        # Every other case aims at the ends, where headers, sizes and directories are.
        at = int(rng.integers(len(data)) if case % 2 else rng.integers(-300, 150) % len(data))
        size = int(rng.integers(1, 40))
        match case % 5:
            case 0 | 1:
                copy[at] ^= 1 << int(rng.integers(8))
            case 2:
                del copy[at:]
            case 3:
                copy[at : at + size] = b"\xff" * len(copy[at : at + size])
            case 4:
                copy[at : at + size] = rng.bytes(int(rng.integers(60)))
        yield copy


def survives(path, read, seed):
    expected, outcomes = read(), collections.Counter()
    tracemalloc.start()
    try:
        for copy in damaged_copies(path.read_bytes(), seed):
            path.write_bytes(copy)
            try:
                np.testing.assert_equal(read(), expected)
                outcomes["right data"] += 1
            except UserError as error:
                assert path.name in str(error)
                outcomes["clear error"] += 1
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    print(path.name, dict(outcomes))
    assert outcomes["clear error"] > CASES / 4


@pytest.mark.parametrize(
    "name",
    [
        "manifest.json",
        "meta/meta.0.npz",
        *(f"replay_logs/$store$_{field}_ckpt.0.gz" for field in ("observation", "action", "reward")),
    ],
)
def test_damaged_dataset_files(tmp_path, name):
    episodes = [{**toy_episode(i, 20 + i), "action_probabilities": np.full(20 + i, 0.5)} for i in range(3)]
    write_toy(tmp_path, episodes)

    def read():
        data = open_dataset(tmp_path)
        fields = (
            "observations",
            "actions",
            "rewards",
            "raw_rewards",
            "action_probabilities",
            "truncated",
            "raw_return",
        )
        return data.environment, [[getattr(episode, field) for field in fields] for episode in data.episodes]

    survives(tmp_path / name, read, seed=len(name))


@pytest.mark.parametrize("field", ["terminal", "add_count", "invalid_range"])
def test_damaged_files_that_only_verify_reads(tmp_path, field):
    write_toy(tmp_path, [toy_episode(i, 20 + i) for i in range(3)])
    shard = step_index(open_dataset(tmp_path)).shards.open(0)
    survives(shard.folder.shard_file(field, 0), lambda: shard.read_array(field), seed=len(field))


@pytest.mark.parametrize("name", ["checkpoints/checkpoint.0.npz", "policies/policy.0.npz"])
def test_damaged_checkpoints_and_policies(tmp_path, name):
    options = (
        "Runner.num_iterations=1",
        "Runner.training_steps=10",
        "Runner.evaluation_steps=0",
        "DQNNetwork.hidden_sizes=[4]",
    )
    path = train(tmp_path, *options, config="cartpole.gin") / name

    def read():
        record, arrays = saved.load(path, CheckpointRecord if "checkpoint" in name else PolicyRecord)
        return vars(record), arrays.arrays

    survives(path, read, seed=len(name))


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("a data file was unpickled",)


@pytest.mark.parametrize(
    "payload",
    [
        npy_header((10**12,), np.int64) + bytes(8),
        npy_header((1,), object) + pickle.dumps(Bomb()),
        pickle.dumps(Bomb()),
    ],
    ids=["absurd shape", "object array", "pickle"],
)
def test_well_formed_containers_with_hostile_contents(tmp_path, payload):
    write_toy(tmp_path, [toy_episode(0, 5)])
    (tmp_path / "replay_logs/$store$_action_ckpt.0.gz").write_bytes(gzip.compress(payload))
    with pytest.raises(UserError, match=r"action_ckpt\.0\.gz is damaged"):
        open_dataset(tmp_path).episodes[0]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("record.npy", payload)
    (tmp_path / "policy.npz").write_bytes(archive.getvalue())
    with pytest.raises(UserError, match=r"policy\.npz is damaged"):
        policies.load_policy(tmp_path / "policy.npz")


def test_verify_names_every_damaged_file(atari_run, tmp_path, capsys):
    folder = shutil.copytree(atari_run, tmp_path / "run")
    assert cli("verify", folder) == 0
    logs = folder / "replay_logs"
    flipped, cut, deleted = (
        logs / f"$store$_{name}.gz"
        for name in ("observation_ckpt.0", "observation_ckpt.1", "terminal_ckpt.1")
    )
    flip_byte(flipped)
    cut.write_bytes(cut.read_bytes()[:-9])
    deleted.unlink()
    flip_byte(policy := folder / "policies/policy.1.npz")
    swapped = shutil.copy(logs / "$store$_action_ckpt.0.gz", logs / "$store$_action_ckpt.2.gz")
    capsys.readouterr()
    assert cli("verify", folder) == 1
    named = [line.partition(" is ")[0] for line in capsys.readouterr().out.splitlines()]
    assert sorted(named) == sorted(map(str, (flipped, cut, deleted, swapped, policy)))


def test_verify_checks_invariants_that_checksums_cannot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("batch_rl.dataset.writer._check_episode", lambda *_: None)
    write_toy(tmp_path, [{**toy_episode(0, 3), "actions": np.array([0, 9, 0])}])
    assert cli("verify", tmp_path) == 1
    assert "actions must index the action set" in capsys.readouterr().out
