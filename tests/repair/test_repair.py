import shutil

import pytest
from helpers import (
    FIXTURES,
    assert_same_steps,
    cli,
    digests,
    flip_byte,
    manifest,
    toy_episode,
    train_tiny,
    write_toy,
)

from batch_rl import UserError, open_dataset
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import read_manifest
from batch_rl.storage.records import to_fields


@pytest.fixture
def folder(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "my run")


def test_a_sound_run_is_left_exactly_as_it_is(folder, capsys):
    before = digests(folder, "**/*")
    assert cli("repair", folder) == 0 and "nothing to repair" in capsys.readouterr().out
    assert digests(folder, "**/*") == before


def test_a_damaged_manifest_is_rebuilt_and_set_aside(folder, tiny_run, capsys):
    (folder / "manifest.json").write_text("{")
    for attempt in (open_dataset, train_tiny):
        with pytest.raises(UserError, match=f"manifest.json is damaged.*batch-rl repair '{folder}'"):
            attempt(folder)
    before = digests(folder, "**/*")
    assert cli("repair", folder, "--dry_run") == 0
    assert (
        "Rebuild the manifest from the copy that the run holds, with 5 iterations" in capsys.readouterr().out
    )
    assert digests(folder, "**/*") == before
    assert cli("repair", folder) == 0
    assert digests(folder, "manifest.json") == digests(tiny_run, "manifest.json")
    assert (folder / "set_aside/1/manifest.json").read_text() == "{"


@pytest.mark.parametrize("name", ["atari", "online", "offline"])
def test_the_lost_manifest_of_a_version_1_run(name, tmp_path, capsys):
    released = FIXTURES / "v1" / name
    folder = shutil.copytree(released, tmp_path / "run")
    (folder / "manifest.json").unlink()
    assert cli("repair", folder) == 0
    unknown = "Which data the run learned from" if name == "offline" else "The checksums that shard"
    assert f"Unknown:  {unknown}" in capsys.readouterr().out
    ours, theirs = (to_fields(read_manifest(RunFolder(run))) for run in (folder, released))
    for key in theirs.keys() - ({"parents", "fixed_data", "platforms"} if name == "offline" else set()):
        assert ours[key] == theirs[key], key
    command = ("train-offline", f"--replay_dir={FIXTURES}/v1/online") if name == "offline" else ("train",)
    cli(
        *command,
        f"--base_dir={folder}",
        f"--gin_files={folder}/config.gin",
        "--gin_bindings=Runner.num_iterations=3",
    )
    assert manifest(folder)["iterations"] == 3 and cli("verify", folder) == 0


def test_the_lost_manifest_of_a_dataset_with_no_agent(tmp_path):
    before = manifest(write_toy(tmp_path, [toy_episode(0, 9), toy_episode(1, 9)], shard_steps=5))
    (tmp_path / "manifest.json").unlink()
    assert cli("repair", tmp_path) == 0 and manifest(tmp_path) == before


def test_lookalikes_get_their_names_back_only_if_they_match(folder, tiny_run, capsys):
    for path in folder.glob("replay_logs/$*"):
        path.rename(path.with_name(path.name.replace("$", "_")))
    for attempt in (open_dataset, train_tiny):
        with pytest.raises(UserError, match="A copy has renamed 20 shard files"):
            attempt(folder)
    capsys.readouterr()
    assert cli("verify", folder) == 1 and len(capsys.readouterr().out.splitlines()) == 1
    wrong = folder / "replay_logs/_store__action_ckpt.4.gz"
    shutil.copy(wrong.with_name("_store__action_ckpt.3.gz"), wrong)
    assert cli("repair", folder) == 0 and "19 shard files with other names" in capsys.readouterr().out
    assert list(folder.glob("replay_logs/_*")) == [wrong]
    assert digests(train_tiny(folder)).items() > digests(tiny_run).items()


@pytest.mark.parametrize("field", ["observation", "reward", "terminal", "add_count", "invalid_range"])
def test_a_file_that_follows_from_the_others_needs_no_training(folder, tiny_run, field):
    flip_byte(path := RunFolder(folder).shard_file(field, 1))
    damaged = path.read_bytes()
    assert cli("repair", folder) == 0
    assert digests(folder) == digests(tiny_run)
    assert (folder / "set_aside/1/replay_logs" / path.name).read_bytes() == damaged


def test_data_that_cannot_be_made_again_is_given_up_only_on_request(tmp_path, capsys):
    episodes = [toy_episode(number, 9) for number in range(3)]
    folder = write_toy(tmp_path / "run", episodes, shard_steps=5)
    (folder / "meta/meta.1.npz").unlink()
    assert cli("repair", folder) == 1 and "--drop_lost" in capsys.readouterr().out
    assert len(manifest(folder)["shards"]) == 3
    assert cli("repair", folder, "--drop_lost") == 0 and cli("verify", folder) == 0
    assert len(list(folder.glob("set_aside/1/replay_logs/*.1.gz"))) == 6
    assert_same_steps(open_dataset(folder), open_dataset(write_toy(tmp_path / "rest", episodes[::2])))


def test_a_lost_config_is_written_again(folder, tiny_run):
    (folder / "config.gin").unlink()
    assert cli("repair", folder) == 0
    assert digests(folder, "config.gin") == digests(tiny_run, "config.gin")


def test_a_live_run_is_not_repaired_but_its_copy_is_free(folder, tmp_path, capsys):
    with RunLock(RunFolder(folder)):
        assert cli("repair", folder) == 1 and "is being written" in capsys.readouterr().err
        copy = shutil.copytree(folder, tmp_path / "copy")
        cli("status", tmp_path)
        assert "1 finished, 1 running" in capsys.readouterr().out
        assert manifest(train_tiny(copy, "Runner.num_iterations=6"))["iterations"] == 6


@pytest.mark.parametrize(("lost", "kept"), [("checkpoints/*", 5), ("replay_logs/*action_ckpt.[34].gz", 3)])
def test_giving_up_keeps_the_whole_shards_as_data(folder, tiny_run, lost, kept, capsys):
    for path in folder.glob(lost):
        path.unlink()
    assert cli("repair", folder, "--drop_lost") == 0 and cli("verify", folder) == 0
    assert f"OK, {kept} shards" in capsys.readouterr().out
    assert digests(folder).items() <= digests(tiny_run).items()
    with pytest.raises(UserError, match=r"kept as data.*touch .*redo\.txt"):
        train_tiny(folder, "Runner.num_iterations=6")
    (folder / "redo.txt").touch()
    assert manifest(train_tiny(folder, "Runner.num_iterations=6"))["iterations"] == 6
    assert cli("verify", folder) == 0 and "cannot resume" not in capsys.readouterr().out


def test_a_compact_export_is_named_as_one_and_never_given_up(tiny_run, tmp_path, capsys):
    cli("export", tiny_run, tmp_path / "compact", "--format=compact")
    assert cli("verify", tmp_path) == 0 and "stored without its frames" in capsys.readouterr().out
    assert cli("repair", tmp_path, "--drop_lost") == 0
    assert digests(tmp_path / "compact") == digests(tiny_run)


def test_a_lost_policy_can_be_given_up(folder, capsys):
    (folder / "policies/policy.0.npz").unlink()
    assert cli("repair", folder) == 0 and "--drop_lost" in capsys.readouterr().out
    assert [cli("verify", folder), cli("repair", folder, "--drop_lost"), cli("verify", folder)] == [1, 0, 0]
    assert manifest(folder)["iterations"] == 5


@pytest.mark.parametrize("name", ["checkpoints/checkpoint.4.npz", "policies/policy.4.npz", "meta/meta.4.npz"])
def test_a_launch_takes_up_a_finished_run_that_repair_left_work_in(tiny_run, tmp_path, name, capsys):
    folder = shutil.copytree(tiny_run, tmp_path / "CartPole-v1/1")
    launch = ("launch", f"--root={tmp_path}", "--seeds=1", f"--gin_files={folder}/config.gin", "--dry_run")
    (folder / name).write_bytes(b"cut")
    cli("repair", tmp_path)
    cli(*launch)
    assert "1 to run" in capsys.readouterr().out
    (folder / "meta/meta.2.npz").unlink()
    with pytest.raises(UserError, match=r"meta\.2\.npz is missing"):
        cli(*launch)
