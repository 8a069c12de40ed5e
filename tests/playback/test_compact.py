"""A run that is stored without its frames opens as it is, and gives the frames of the original."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import (
    BRIEF,
    FIXTURES,
    as_if_made_by_another_ale,
    assert_same_steps,
    assert_same_weights,
    cli,
    digests,
    files_limited_to,
    flip_byte,
    run,
    run_with,
    train_offline,
    wait_for,
)

import batch_rl
from batch_rl import UserError, open_dataset, open_games
from batch_rl.dataset.reader import step_index
from batch_rl.playback import replayer
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest
from batch_rl.storage.npy import read_archive, write_archive

DRAW = "import batch_rl, sys, zlib; print(zlib.crc32(next(batch_rl.load(sys.argv[1]).batches(64, 0)).state))"


@pytest.fixture
def compact(full_size_run, tmp_path, cache):
    cli("export", full_size_run, tmp_path / "compact")
    return tmp_path / "compact"


@pytest.fixture
def original(full_size_run):
    return open_dataset(full_size_run)


def made(cache):
    return sorted(cache.glob("shards/*/frames.*"))


def assert_same_batch(data, other):
    np.testing.assert_equal(*(next(one.batches(256, seed=0, n_step=3)) for one in (data, other)))


def test_returns_actions_and_rewards_need_no_frames(compact, original, cache, capsys):
    data = open_dataset(compact)
    np.testing.assert_array_equal(data.returns, original.returns)
    for ours, theirs in zip(data.episodes, original.episodes, strict=True):
        for name in ("actions", "rewards", "raw_rewards", "lives", "returns_to_go"):
            np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))
    assert cli("inspect", compact) == cli("verify", compact) == cli("status", compact) == 0
    assert "missing" not in capsys.readouterr().out
    assert not cache.exists()


def test_every_way_of_reading_gives_the_originals_frames_and_changes_no_file(
    compact, original, full_size_run, each_build, monkeypatch
):
    before = digests(compact, "**/*")
    assert_same_batch(open_dataset(compact), original)
    monkeypatch.setattr(replayer, "replay_each", None)  # They are made only once.
    for preload in (True, "decoded"):
        assert_same_batch(open_dataset(compact, preload=preload), original)
    assert_same_batch(pickle.loads(pickle.dumps(open_dataset(compact))), original)
    assert_same_batch(open_games(compact), open_games(full_size_run))
    assert_same_steps(open_dataset(compact), original)
    np.testing.assert_equal(
        *(next(one.sequences(40, 8, seed=0)) for one in (open_dataset(compact), original))
    )
    assert digests(compact, "**/*") == before


@pytest.mark.parametrize("preload", [False, True, "decoded"])
def test_a_subset_makes_only_its_own_frames(compact, original, cache, preload):
    part = batch_rl.load(compact, "30%", seed=2, preload=preload)
    if preload:
        count = len(made(cache))
        shutil.rmtree(cache)
    assert_same_batch(part, original.subset("30%", seed=2))
    assert (count if preload else len(made(cache))) == part.num_episodes < original.num_episodes
    assert cache.exists() != bool(preload)


def test_a_loop_over_episodes_makes_more_and_more_at_once(compact, cache):
    counts = []
    for episode in open_dataset(compact).episodes[:5]:
        assert len(episode.observations) == len(episode) + 1
        counts.append(len(made(cache)))
    assert counts == [1, 2, 4, 4, 8]


def test_scattered_episodes_make_only_their_own_frames(compact, cache):
    for count, episode in enumerate(open_dataset(compact).episodes[:8:2], 1):
        assert len(episode.observations) == len(episode) + 1 and len(made(cache)) == count


def test_an_offline_agent_learns_the_same(compact, full_size_run, tmp_path):
    assert_same_weights(
        *(
            train_offline(tmp_path / f"{n}/run", data, "--seed=1", *BRIEF)
            for n, data in enumerate([compact, full_size_run])
        )
    )


def test_exports_and_checks_take_it(compact, full_size_run, tmp_path):
    for name, source in (("ours", compact), ("theirs", full_size_run)):
        cli("export", source, tmp_path / name, "--format=dqn_replay", "--shard_rows=1000")
    assert digests(tmp_path / "ours", "replay_logs/*") == digests(tmp_path / "theirs", "replay_logs/*")
    assert cli("verify", compact, "--resimulate=2") == 0


def test_a_run_that_is_partly_rebuilt_opens_and_one_that_trains_needs_its_files(
    compact, original, full_size_run, tmp_path
):
    frames = "replay_logs/$store$_observation_ckpt.1.gz"
    shutil.copy(full_size_run / frames, compact / frames)
    assert_same_batch(open_dataset(compact), original)
    assert cli("verify", compact) == 1
    (shutil.copytree(full_size_run, tmp_path / "trained") / frames).unlink()
    with pytest.raises(UserError, match=r"observation_ckpt\.1\.gz is missing"):
        open_dataset(tmp_path / "trained")


def test_an_export_of_an_older_release_opens(tmp_path, cache):
    cli("pull", FIXTURES / "v2/export", tmp_path / "pulled", "--no_frames")
    cli("pull", FIXTURES / "v2/export", tmp_path / "rebuilt")
    data = open_dataset(tmp_path / "pulled")
    assert not step_index(data).shards.open(0).running_checksums
    assert_same_steps(data, open_dataset(tmp_path / "rebuilt"))


@pytest.mark.parametrize("while_open", [False, True])
def test_a_damaged_cache_is_made_again(compact, original, cache, while_open):
    assert_same_batch(data := open_dataset(compact), original)
    flipped, cut, emptied, gone, one, other, *_ = files = made(cache)
    before = [path.read_bytes() for path in files]
    flip_byte(flipped)
    os.truncate(cut, 1000)
    os.truncate(emptied, 0)
    gone.unlink()
    shutil.copy(one, other)
    assert_same_steps(data if while_open else open_dataset(compact), original)
    assert [path.read_bytes() for path in files] == before


def test_the_cache_may_be_deleted_while_it_is_read(compact, original, cache):
    assert_same_batch(data := open_dataset(compact), original)
    shutil.rmtree(cache)
    assert_same_batch(data, original)


def test_with_a_full_disk_the_frames_stay_in_memory(compact, original, cache, monkeypatch):
    data = open_dataset(compact)
    with files_limited_to(100), pytest.warns(UserWarning, match="kept in memory"):
        step_index(data).make_frames()
    assert {path.name for path in cache.glob("shards/*/*")} == {"lock"}
    assert_same_batch(data, original)
    monkeypatch.setattr("batch_rl.playback.compact.spare_memory", lambda: 0)
    with files_limited_to(100), pytest.raises(UserError, match="nor has the memory"):
        step_index(open_dataset(compact)).make_frames()


def test_a_cache_that_cannot_be_written_is_named_before_any_work(compact, cache, monkeypatch):
    cache.touch()
    monkeypatch.setattr("batch_rl.system.workers.Workers.submit", None)
    with pytest.raises(UserError, match=f"cache {cache} cannot be written to.*BATCH_RL_CACHE"):
        next(open_dataset(compact).batches())


@pytest.mark.parametrize("has_own_checksums", [True, False])
def test_frames_that_are_not_the_logged_ones_are_never_kept(compact, cache, has_own_checksums):
    folder = RunFolder(compact)
    arrays = read_archive(folder.sidecar(0))
    sums = arrays.pop("running_checksum")
    with folder.sidecar(0).open("wb") as file:
        write_archive(
            file, arrays | ({"running_checksum": sums + 1} if has_own_checksums else {}), compress=True
        )
    if not has_own_checksums:
        (manifest := read_manifest(folder)).shards[0].checksums["observation"] += 1
        write_manifest(folder, manifest)
    with pytest.raises(UserError, match="does not reproduce shard 0"):
        next(open_dataset(compact).batches())
    assert not made(cache)


def test_a_shard_that_another_process_is_making_is_left_to_it(compact, original, cache, monkeypatch):
    theirs = step_index(open_dataset(compact)).shards.open(0)
    with contextlib.ExitStack() as held:
        assert theirs.cache.claim(held)
        seen = []

        def while_waiting(_):
            seen.append(len(made(cache)))
            held.close()

        monkeypatch.setattr("batch_rl.playback.cache.time.sleep", while_waiting)
        assert_same_batch(open_dataset(compact), original)
    assert seen[0] == original.num_episodes - theirs.info.episodes


def test_ctrl_c_ends_a_thread_that_waits_for_another_process(compact, monkeypatch, request):
    as_if_made_by_another_ale(compact)  # Such runs are played in threads.
    monkeypatch.setattr(replayer, "usable_cores", lambda: 9)
    waits = []

    def while_waiting(seconds):
        if not waits:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        waits.append(time.sleep(seconds))
        assert len(waits) < 100

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's is ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    data = open_dataset(compact).subset("shards:0")
    with contextlib.ExitStack() as held, pytest.raises(KeyboardInterrupt):
        assert step_index(data).shards.open(0).cache.claim(held)
        monkeypatch.setattr(
            "batch_rl.playback.cache.time", Mock(sleep=while_waiting, monotonic=time.monotonic)
        )
        next(data.batches(1, 0))
    assert len(waits) < 100


def test_a_process_that_has_stalled_is_not_waited_for(compact, original, monkeypatch):
    monkeypatch.setattr("batch_rl.playback.cache._STALLED_SECONDS", 0.3)
    with contextlib.ExitStack() as held:
        assert step_index(open_dataset(compact)).shards.open(0).cache.claim(held)
        assert_same_batch(open_dataset(compact), original)


@pytest.mark.slow
def test_unguarded_scripts_may_ask_at_once_and_after_a_kill(compact, full_size_run, cache, tmp_path):
    (script := tmp_path / "script.py").write_text(DRAW)
    command = [sys.executable, script, compact]
    with subprocess.Popen(command) as killed:
        wait_for(lambda: made(cache))
        killed.kill()
    left = made(cache)[0].with_name("0.partial")
    left.touch()
    made(cache)[0].unlink()
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert {job.communicate()[0] for job in jobs} == {run([sys.executable, script, full_size_run]).stdout}
    assert [job.returncode for job in jobs] == [0, 0, 0] and not left.exists()


@pytest.mark.slow
def test_a_loaders_workers_read_it_and_mend_it(compact, original, cache):
    script = """
import shutil, sys, batch_rl, torch
from batch_rl.interop.torch import TransitionDataset
steps = TransitionDataset(batch_rl.open_dataset(sys.argv[1]).subset("first:20%"))
shutil.rmtree(sys.argv[2])
print(sum(batch.state.sum().item() for batch in torch.utils.data.DataLoader(steps, 64, num_workers=1)))
"""
    frames = [episode.observations[:-1].sum(axis=(1, 2)) for episode in original.subset("first:20%").episodes]
    expected = sum(int(sums[: len(sums) - back].sum()) for sums in frames for back in range(4))
    assert run_with("torch", script, compact, cache) == expected
