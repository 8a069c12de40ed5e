"""`batch-rl derive` writes the same play with other observations."""

import dataclasses
import json
import shutil

import cv2
import numpy as np
import pytest
from helpers import (
    BRIEF,
    FIXTURES,
    assert_same_steps,
    cli,
    digests,
    last_weights,
    metrics,
    toy_episode,
    train_offline,
    write_toy,
)

from batch_rl import UserError, make_env, open_dataset
from batch_rl.dataset.reader import take_subset
from batch_rl.storage.appender import Appender
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest
from batch_rl.tools import resimulate

FLAGS = ("--screen_size=32", "--color", "--ram")


@pytest.fixture(scope="module")
def derived(atari_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("derived")
    cli("derive", atari_run.parents[1], folder, *FLAGS)
    return folder / "Breakout/1"


@pytest.fixture
def compact(atari_run, tmp_path):
    cli("export", atari_run, tmp_path / "compact")
    return tmp_path / "compact"


def test_colour_frames_and_ram_are_the_consoles(atari_run, derived):
    source, episode = (open_dataset(folder).episodes[-1] for folder in (atari_run, derived))
    first, *frames = resimulate(source)
    pooled = [first.rgb, *(np.maximum(a.rgb, b.rgb) for a, b in zip(frames[2::4], frames[3::4], strict=True))]
    expected = [cv2.resize(screen, (32, 32), interpolation=cv2.INTER_AREA) for screen in pooled]
    assert episode.observations.shape == (len(source) + 1, 32, 32, 3)
    assert (
        np.abs(episode.observations.astype(int) - expected).max() <= 1
    )  # OpenCV's rounding depends on the CPU.
    np.testing.assert_array_equal(episode.extras["ram"], [first.ram, *(frame.ram for frame in frames[3::4])])
    for name in ("actions", "raw_rewards", "action_probabilities", "lives"):
        np.testing.assert_array_equal(getattr(episode, name), getattr(source, name))


def test_the_result_is_a_dataset_like_any_other(derived, tmp_path):
    data = open_dataset(derived, preload="decoded")
    assert next(data.batches(5, n_step=2)).next_state.shape == (5, 32, 32, 3, 4)
    assert next(data.sequences(6, 2)).state.shape == (2, 6, 32, 32, 3, 4)
    cut = take_subset(data, "paper:0.001%", 0, check_names=False).episodes[0]
    np.testing.assert_array_equal(cut.extras["ram"], data.episodes[0].extras["ram"][: len(cut) + 1])
    np.testing.assert_array_equal(
        make_env(data, stack=False).reset(seed=0)[0], data.episodes[0].observations[0]
    )
    assert (
        cli("verify", derived, "--resimulate=2") == cli("report", derived, f"--output={tmp_path}/r.html") == 0
    )


@pytest.mark.slow
def test_an_agent_learns_from_colour_with_its_convolutions(derived, tmp_path):
    train_offline(
        tmp_path,
        derived,
        *BRIEF,
        "Runner.num_iterations=1",
        "Runner.evaluation_steps=1",
        "Runner.num_eval_envs=1",
        "Agent.augment=@random_shift",
    )
    assert last_weights(tmp_path)["weights/params/NatureTorso_0/Conv_0/kernel"].shape == (8, 8, 12, 32)
    assert metrics(tmp_path)[-1]["eval_episodes"]


@pytest.mark.slow
def test_minari_gets_colour_ram_and_lives(derived, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari", reason="needs the minari extra")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    cli("export", derived, tmp_path / "colour-v0", "--format=minari")
    theirs, ours = minari.load_dataset("colour-v0"), open_dataset(derived).episodes[1]
    np.testing.assert_equal(
        [theirs[1].observations, theirs[1].infos["ram"], theirs[1].infos["lives"]],
        [ours.observations, ours.extras["ram"], ours.lives],
    )
    assert theirs.recover_environment().observation_space == theirs.observation_space


def test_it_adds_lives_to_version_1_data(tmp_path):
    old = open_dataset(FIXTURES / "v1/atari")
    cli("derive", FIXTURES / "v1/atari", tmp_path)
    assert_same_steps(open_dataset(tmp_path), old)
    assert old.episodes[1].lives is None and open_dataset(tmp_path).episodes[1].lives[0] == 5


def test_from_a_compact_export_and_after_an_interruption_it_writes_the_same_bytes(
    compact, derived, tmp_path, monkeypatch, capsys
):
    def interrupted(self, manifest):
        if manifest.iterations == 2:
            raise KeyboardInterrupt
        commit(self, manifest)

    commit = Appender.commit
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Appender, "commit", interrupted)
        cli("derive", compact, tmp_path / "out", *FLAGS)
    for flags, message in (
        ((), "observation_shape"),
        (FLAGS[:2], "ram: True"),
        ((*FLAGS, "--subset=50%"), "subset"),
    ):
        with pytest.raises(UserError, match=f"holds other data .{message}"):
            cli("derive", compact, tmp_path / "out", *flags)
    cli("derive", compact, tmp_path / "out", *FLAGS)
    assert digests(tmp_path / "out") == digests(derived) and "3 shards (2 new)" in capsys.readouterr().out


def test_a_subset_gives_its_episodes_whole(atari_run, tmp_path, capsys):
    subset = "shards:1-2+50%"
    cli("derive", atari_run, tmp_path / "half", f"--subset={subset}", "--seed=3")
    assert_same_steps(open_dataset(tmp_path / "half"), open_dataset(atari_run).subset(subset, seed=3))
    assert cli("verify", tmp_path / "half") == 0
    cli("export", tmp_path / "half", f"file://{tmp_path}/out")
    assert (
        "only with the ale-py version" in capsys.readouterr().out
        and subset in (tmp_path / "out/README.md").read_text()
    )
    (tmp_path / "half/meta/meta.2.npz").unlink()
    with pytest.raises(UserError, match=r"meta\.2\.npz is missing"):
        cli("derive", atari_run, tmp_path / "half", f"--subset={subset}", "--seed=3")
    with pytest.raises(UserError, match="needs millions"):
        cli("derive", atari_run, tmp_path / "head", "--subset=paper:0.001%")
    with pytest.MonkeyPatch.context() as patch:  # Only "paper:" cuts the episodes of so short a run.
        patch.setattr("batch_rl.dataset.reader.check_share", lambda *_: None)
        cli("derive", atari_run, tmp_path / "head", "--subset=paper:0.001%")
    assert open_dataset(tmp_path / "head").num_steps == 70 and "are whole here" in capsys.readouterr().out
    assert cli("derive", atari_run, tmp_path / "head", "--subset=paper:0.001%") == 0  # It has begun.


@pytest.mark.parametrize("frames", [True, False])
def test_play_that_does_not_match_the_source_is_refused(atari_run, compact, tmp_path, frames):
    folder = RunFolder(shutil.copytree(atari_run, tmp_path / "copy") if frames else compact)
    manifest = read_manifest(folder)
    if frames:
        manifest = dataclasses.replace(
            manifest, environment=dataclasses.replace(manifest.environment, frame_skip=3)
        )
    manifest.shards[0].checksums["observation"] += 1
    write_manifest(folder, manifest)
    with pytest.raises(UserError, match=r"does not reproduce shard 0 of .*: the .* differ"):
        cli("derive", folder.root, tmp_path / "out")
    assert not list(tmp_path.glob("out/*/*.gz"))


def test_mistakes_are_refused_before_anything_is_written(atari_run, tiny_run, tmp_path):
    toy = write_toy(tmp_path / "toy", [toy_episode(0, 3)])
    for arguments, message in {
        (toy, tmp_path / "out"): "no Atari emulator states",
        (atari_run, tmp_path / "out", "--screen_size=6400"): "from 8 to 512",
        (atari_run, atari_run / "out"): "inside the source",
        (atari_run, tiny_run): "holds other data",
        (atari_run, tmp_path): "not an empty folder",
    }.items():
        with pytest.raises(UserError, match=message):
            cli("derive", *arguments)
    assert list(tmp_path.iterdir()) == [toy]


def test_status_calls_a_whole_derived_run_finished(derived, capsys):
    assert cli("status", derived, "--json") == 0
    assert [run["state"] for run in json.loads(capsys.readouterr().out)] == ["finished"]
