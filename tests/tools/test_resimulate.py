import re

import cv2
import numpy as np
import pytest
from helpers import (
    assert_same_steps,
    cli,
    digests,
    flip_byte,
    random_run,
    slow,
    toy_episode,
    train,
    write_toy,
)
from PIL import Image, ImageSequence

from batch_rl import UserError, open_dataset
from batch_rl.frames.screens import NativeScreens
from batch_rl.playback.checks import difference
from batch_rl.playback.player import Player, read_scripts
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.tools import executed_actions, resimulate

REMEMBERING = [
    "Assault",
    "BeamRider",
    "Berzerk",
    "ElevatorAction",
    "IceHockey",
    "Solaris",
    "Tennis",
    "TimePilot",
    "YarsRevenge",
]


@pytest.mark.parametrize("game", [REMEMBERING[0], *map(slow, REMEMBERING[1:]), "Qbert"])
def test_a_later_episode_replays_alone_from_its_start_state(tmp_path, game):
    more = ["Runner.max_steps_per_episode=27000", "Runner.training_steps=400"] if game == "Qbert" else []
    folder = RunFolder(random_run(tmp_path, game, *more))
    manifest = read_manifest(folder)
    shard = Shard(folder, manifest, manifest.shards[1])
    log = Player(shard.spec).play(read_scripts(shard)[-1])
    assert difference(log, StoredEpisode(shard, shard.info.episodes - 1), frames=True) is None


def test_native_frames_pool_into_the_stored_observations(full_size_run):
    episode = next(episode for episode in open_dataset(full_size_run).episodes if not episode.truncated)
    first, *frames = resimulate(episode)
    assert (first.step, first.rgb.shape, first.ram.shape) == (-1, (210, 160, 3), (128,))
    assert sum(frame.reward for frame in frames) == episode.raw_return
    assert [frame.action for frame in frames] == executed_actions(episode).ravel()[: len(frames)].tolist()
    assert (first.ram[57], frames[-1].ram[57]) in ((5, 0), (0, 0))  # Lives.
    for step in range(0, len(episode) - 1, 9):
        grey = [cv2.cvtColor(frame.rgb, cv2.COLOR_RGB2GRAY) for frame in frames[4 * step + 2 : 4 * step + 4]]
        pooled = cv2.resize(np.maximum(*grey), (84, 84), interpolation=cv2.INTER_AREA)
        assert (
            np.abs(pooled.astype(int) - episode.observations[step + 1]).max() <= 1
        )  # ALE rounds grey its own way.


def test_render(full_size_run, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1"
    )  # Or it forks this process, which has loaded JAX.
    screens = [frame.rgb for frame in resimulate(open_dataset(full_size_run).episodes[1])][:121]
    cli("render", full_size_run, "--episode=1", "--max_steps=30", f"--output={tmp_path}/a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        np.testing.assert_array_equal(
            [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)], screens[::3]
        )
    with pytest.raises(UserError, match="no episode 500"):
        cli("render", full_size_run, "--episode=500")
    ffmpeg = pytest.importorskip("imageio_ffmpeg", reason="needs the video extra")
    cli("render", full_size_run, "--episode=1", "--max_steps=30", f"--output={tmp_path}/a.mp4")
    header, *frames = ffmpeg.read_frames(str(tmp_path / "a.mp4"))
    assert (header["size"], len(frames)) == ((320, 420), 121)


@pytest.mark.slow
def test_verify_catches_frames_that_the_emulator_did_not_give(tmp_path, monkeypatch, capsys):
    brief = ("Runner.training_steps=40", "Runner.max_steps_per_episode=20")
    assert cli("verify", random_run(tmp_path / "good", "Pong", *brief), "--resimulate=all") == 0
    assert "4 episodes match" in capsys.readouterr().out
    observe = NativeScreens.frame
    monkeypatch.setattr(NativeScreens, "frame", lambda self: observe(self)[::-1])
    forged = random_run(tmp_path / "forged", "Pong", *brief)
    assert cli("verify", forged) == 0
    assert cli("verify", forged, "--resimulate=1") == 1
    assert "stored frames are not the emulator's" in capsys.readouterr().out
    (forged / "replay_logs/$store$_observation_ckpt.0.gz").unlink()
    with pytest.raises(UserError, match="does not reproduce shard 0"):
        cli("rebuild", forged)
    assert not (forged / "replay_logs/$store$_observation_ckpt.0.gz").exists()


def test_whole_frames_that_the_manifest_does_not_list_are_neither_passed_nor_rebuilt(tmp_path, capsys):
    folder = RunFolder(random_run(tmp_path, "Pong", "Runner.num_iterations=1", "Runner.training_steps=1"))
    manifest = read_manifest(folder)
    manifest.shards[0].checksums["observation"] += 1
    write_manifest(folder, manifest)
    assert cli("verify", tmp_path) == 1 and "does not match the manifest" in capsys.readouterr().out
    with pytest.raises(UserError, match="does not reproduce shard 0"):
        cli("rebuild", tmp_path)


def test_a_compact_export_rebuilds_to_the_same_bytes(full_size_run, tmp_path, capsys):
    compact = tmp_path / "compact"
    cli("export", full_size_run, compact, "--format=compact")
    assert not list(compact.glob("**/*observation*")) and not (compact / "policies").exists()
    cli("rebuild", compact)
    assert re.search(
        rf"frames of {open_dataset(compact).num_steps:,} steps should take about \dm \d\ds on",
        capsys.readouterr().out,
    )
    assert digests(compact) == digests(full_size_run)


def test_a_fault_met_while_playing_ahead_waits_until_the_shards_before_it_are_rebuilt(
    full_size_run, tmp_path
):
    compact = tmp_path / "compact"
    cli("export", full_size_run, compact, "--format=compact")
    flip_byte(compact / "replay_logs/$store$_action_ckpt.1.gz")
    with pytest.raises(UserError, match=r"action_ckpt\.1"):
        cli("rebuild", compact)
    (rebuilt,) = compact.glob("replay_logs/*observation*")
    assert rebuilt.read_bytes() == (full_size_run / "replay_logs/$store$_observation_ckpt.0.gz").read_bytes()


def test_rebuild_with_another_compressor_and_a_gym_environment(tmp_path, monkeypatch):
    monkeypatch.setattr("batch_rl.storage.compression._LEVEL", 0)
    options = ("Runner.num_iterations=1", "Runner.training_steps=100", "Runner.evaluation_steps=0")
    original = train(tmp_path / "original", *options, config="cartpole.gin")
    monkeypatch.undo()
    cli("export", original, tmp_path / "copy", "--format=compact")
    cli("rebuild", tmp_path / "copy")
    assert digests(tmp_path / "copy", "meta/*") != digests(original, "meta/*")
    assert_same_steps(open_dataset(tmp_path / "copy"), open_dataset(original))
    assert cli("verify", tmp_path / "copy") == 0


def test_data_without_start_states_is_refused(tmp_path):
    run = write_toy(tmp_path / "run", [toy_episode(0, 3)])
    with pytest.raises(UserError, match="could never be rebuilt"):
        cli("export", run, tmp_path / "out", "--format=compact")
    assert cli("verify", run, "--resimulate") == 1
