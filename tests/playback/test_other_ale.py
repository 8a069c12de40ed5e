"""Frames come out the same where the saved start states are of no use, since another ale-py wrote them."""

import os
import shutil
import sys
import threading

import numpy as np
import pytest
from helpers import OTHER_ALE, as_if_made_by_another_ale, assert_same_steps, cli, digests, random_run, run

from batch_rl import open_dataset
from batch_rl.playback import replayer
from batch_rl.storage.npy import read_archive, write_archive
from batch_rl.tools import resimulate


@pytest.fixture(scope="module")
def remembering(tmp_path_factory):
    """Assault's episodes depend on those before them."""
    folder = tmp_path_factory.mktemp("data") / "Assault/1"
    return random_run(folder, "Assault", "--seed=1", "Runner.num_envs=2", "Runner.num_iterations=3")


@pytest.fixture
def in_order(monkeypatch):
    """Lists the number of episodes of each shard that is played in order."""
    calls, play = [], replayer.Replayer._in_order

    def counting(self, scripts, states):
        calls.append(len(scripts))
        return play(self, scripts, states)

    monkeypatch.setattr(replayer.Replayer, "_in_order", counting)
    return calls


def foreign_export(source, folder, *, has_own_checksums=True):
    cli("export", source, folder)
    as_if_made_by_another_ale(folder)
    for path in () if has_own_checksums else folder.glob("meta/*"):
        arrays = read_archive(path)
        del arrays["running_checksum"]
        with path.open("wb") as file:
            write_archive(file, arrays, compress=True)
    return folder


@pytest.mark.parametrize("has_own_checksums", [True, False])
def test_most_games_need_only_a_plain_reset(full_size_run, tmp_path, cache, in_order, has_own_checksums):
    copy = foreign_export(full_size_run, tmp_path / "copy", has_own_checksums=has_own_checksums)
    ours, theirs = (open_dataset(folder).subset("last:20%") for folder in (copy, full_size_run))
    np.testing.assert_equal(next(ours.batches(200, 0)), next(theirs.batches(200, 0)))
    assert len(list(cache.glob("shards/*/frames.*"))) == ours.num_episodes and not in_order
    np.testing.assert_equal(*(list(resimulate(data.episodes[-1])) for data in (ours, theirs)))


@pytest.mark.parametrize("has_own_checksums", [True, False])
def test_a_game_that_remembers_is_played_in_order(remembering, tmp_path, cache, in_order, has_own_checksums):
    copy = foreign_export(remembering, tmp_path / "copy", has_own_checksums=has_own_checksums)
    ours, theirs = (open_dataset(folder).subset("shards:2") for folder in (copy, remembering))
    assert_same_steps(ours, theirs)
    assert len(in_order) >= 3
    np.testing.assert_equal(*(list(resimulate(data.episodes[-1])) for data in (ours, theirs)))


def test_playing_in_order_resumes_at_the_shard_that_it_had_reached(remembering, tmp_path, cache, in_order):
    copy = foreign_export(remembering, tmp_path / "copy")
    cli("rebuild", copy)
    (copy / "replay_logs/$store$_observation_ckpt.2.gz").unlink()
    in_order.clear()
    cli("rebuild", copy)
    assert len(in_order) == 1 and digests(copy) == digests(remembering)


def test_runs_with_few_emulators_are_rebuilt_side_by_side(remembering, tmp_path, cache, monkeypatch):
    copies = [foreign_export(remembering, tmp_path / "root/1")]
    copies.append(shutil.copytree(copies[0], tmp_path / "root/2"))
    both, play = threading.Barrier(2, timeout=60), replayer.Replayer.play
    monkeypatch.setattr(replayer.Replayer, "play", lambda *arguments: (both.wait(), play(*arguments))[1])
    monkeypatch.setattr(replayer, "usable_cores", lambda: 3)
    cli("rebuild", tmp_path / "root")
    assert digests(copies[0]) == digests(copies[1]) == digests(remembering)


@pytest.mark.slow
@pytest.mark.skipif(not OTHER_ALE.exists(), reason="needs the other ale-py that scripts/test.sh installs")
def test_a_real_other_version_rebuilds_both_kinds(remembering, full_size_run, tmp_path, cache):
    for source in (remembering, full_size_run):
        cli("export", source, tmp_path / "root" / source.parent.name)
    other = {"env": {**os.environ, "PYTHONPATH": str(OTHER_ALE)}}
    assert "ale-py 0.11.2" in run([sys.executable, "-m", "batch_rl", "--version"], **other).stdout
    result = run([sys.executable, "-m", "batch_rl", "rebuild", tmp_path / "root"], **other)
    assert result.returncode == 0, result.stderr
    for source in (remembering, full_size_run):
        assert digests(tmp_path / "root" / source.parent.name) == digests(source)
    assert {path.name.partition("ale-py-")[2] for path in cache.glob("shards/*/states.*")} == {"0.11.2"}
