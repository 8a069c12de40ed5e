"""What a released version stored must open whole in every later one. Never regenerate these fixtures."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import FIXTURES, as_flags, cli, digests, last_weights, manifest, metrics

import batch_rl
from batch_rl import open_dataset
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest

V1 = FIXTURES / "v1"
RELEASED = FIXTURES / "0.2.0"  # Written by commit 2af693c.
COMMANDS = json.loads((RELEASED / "commands.json").read_text())  # By the folder that each wrote.


def resume(module, folder, *flags):
    module._main(
        [
            f"--base_dir={folder}",
            f"--gin_files={folder}/config.gin",
            "--gin_bindings=Runner.num_iterations=3",
            *flags,
        ]
    )
    assert [line["iteration"] for line in metrics(folder)] == [0, 1, 2]


def test_version_1_atari_data_reads_and_replays():
    data = open_dataset(V1 / "atari")
    assert (data.environment.game, data.num_steps, data.num_episodes) == ("Breakout", 80, 2)
    assert data.episodes[1].observations.shape == (41, 84, 84)
    assert cli("verify", V1 / "atari", "--resimulate=all") == 0


def test_a_version_1_online_run_resumes(tmp_path):
    from batch_rl.baselines import train

    folder = shutil.copytree(V1 / "online", tmp_path / "run")
    resume(train, folder)
    assert digests(V1 / "online").items() < digests(folder).items()
    assert cli("verify", folder, "--resimulate=all") == 0


def test_a_version_1_offline_run_resumes(tmp_path):
    from batch_rl.fixed_replay import train

    resume(train, shutil.copytree(V1 / "offline", tmp_path / "run"), f"--replay_dir={V1}/online")


@pytest.mark.parametrize("name", ["atari", "online", "offline"])
def test_the_config_of_a_version_1_run_gives_that_run_again(name, tmp_path):
    command = ("train-offline", f"--replay_dir={V1}/online") if name == "offline" else ("train",)
    cli(*command, f"--base_dir={tmp_path}", f"--gin_files={V1 / name}/config.gin")
    # Another CPU may round differently, so the bytes need not be the same.
    for key in ("steps", "train_return", "loss"):
        ours, theirs = ([line.get(key, 0) for line in metrics(folder)] for folder in (tmp_path, V1 / name))
        assert ours == pytest.approx(theirs, rel=1e-4)
    if name != "offline":
        ours, theirs = ([e.actions.tolist() for e in open_dataset(f).episodes] for f in (tmp_path, V1 / name))
        assert ours == theirs


@pytest.mark.parametrize("name", ["online", "offline"])
def test_version_1_policies_play(name, tmp_path, capsys):
    cli("evaluate", shutil.copytree(V1 / name, tmp_path / name), "--episodes=2", "--json")
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 2


def test_the_torsos_weights_keep_their_version_1_names(atari_run):
    layers = [f"NatureTorso_0/{name}" for name in ("Conv_0", "Conv_1", "Conv_2", "Dense_0")] + ["Dense_0"]
    names = {f"weights/params/{layer}/{part}" for layer in layers for part in ("kernel", "bias")}
    assert set(last_weights(atari_run)) == names


def test_a_version_1_atari_run_resumes_without_lives_and_repeats_a_lost_shard(tmp_path):
    folder = shutil.copytree(V1 / "atari", tmp_path / "run")
    for path in [*folder.glob("checkpoints/*"), folder / "meta/meta.0.npz"]:
        path.unlink()
    cli("repair", folder)
    cli(
        "train",
        f"--base_dir={folder}",
        f"--gin_files={folder}/config.gin",
        "--gin_bindings=Runner.num_iterations=3",
    )
    assert digests(V1 / "atari").items() < digests(folder).items()
    assert open_dataset(folder).episodes[-1].lives is None


def test_a_version_2_run_reads_replays_and_resumes(tmp_path):
    from batch_rl.baselines import train

    folder = shutil.copytree(FIXTURES / "v2/atari", tmp_path / "run")
    spec = open_dataset(folder).environment
    assert (spec.mode, spec.difficulty, spec.noop_max, spec.num_actions) == (4, 1, 30, 18)
    resume(train, folder)
    assert cli("verify", folder, "--resimulate=all") == 0 and open_dataset(folder).episodes[0].lives[0] == 5


def test_a_version_2_export_in_colour_is_pulled(tmp_path):
    cli("pull", FIXTURES / "v2/export", tmp_path)
    episode = open_dataset(tmp_path).episodes[0]
    assert (episode.observations.shape, episode.extras["ram"].shape) == ((21, 16, 16, 3), (21, 128))


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A copy of the runs that version 0.2.0 wrote, as the working directory."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "runs"))


@pytest.mark.parametrize("by_its_config", [False, True])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_of_version_0_2_0_resumes_as_it_began(released, name, by_its_config):
    before, (command, *flags) = manifest(RELEASED / name), COMMANDS[name]
    if by_its_config:
        flags = [
            f"--gin_files={name}/config.gin",
            "--trust",
            *(f for f in flags if f.startswith("--replay_dir")),
        ]
    longer = f"--gin_bindings=Runner.num_iterations={before['iterations'] + 1}"
    cli(command, f"--base_dir={name}", *flags, longer)
    after = manifest(Path(name))
    assert after["iterations"] == before["iterations"] + 1 and after["agent"] == before["agent"]
    settings = read_manifest(RunFolder(RELEASED / name)).settings  # With those that 0.2.0 did not record.
    assert before["settings"].items() < settings.items()
    changed = {key for key, _ in settings.items() ^ after["settings"].items()}
    assert changed <= {"Runner.num_iterations", "Runner.eval_noop_max"}
    kept = ("replay_logs/*", "meta/*", "policies/*")
    assert digests(RELEASED / name, *kept).items() < digests(Path(name), *kept).items()
    assert cli("verify", name) == 0


@pytest.mark.slow
def test_a_run_of_the_expert_config_of_version_0_2_0_resumes_by_its_saved_config(tmp_path):
    """The fixture is only such a run's config.gin, since its weights are large."""
    train, longer = ("train", f"--base_dir={tmp_path}"), "--gin_bindings=Runner.num_iterations=2"
    small = as_flags(["Environment.screen_size=36", "Runner.num_envs=2", "Runner.training_steps=200"])
    cli(*train, f"--gin_files={RELEASED}/saved_expert.gin", *small)
    with pytest.raises(batch_rl.UserError, match="other settings") as refusal:
        cli(*train, "--gin_files=configs/expert.gin", "--game=Pong", "--seed=3", longer)
    cli(*train, re.search(r"--gin_files=\S+\.gin", str(refusal.value))[0], longer)
    after = manifest(tmp_path)
    assert (after["iterations"], after["settings"]["Agent.loss"]) == (2, "@advantage_loss")


def test_a_lost_shard_of_random_play_on_many_emulators_comes_out_as_version_0_2_0_cut_it(released):
    Path("atari/meta/meta.1.npz").unlink()
    cli("repair", "atari")
    cli(*COMMANDS["atari"], "--base_dir=atari")
    assert digests(Path("atari")) == digests(RELEASED / "atari")


def test_a_python_policys_data_of_version_0_2_0_is_carried_on(released):
    def right(states):
        return [2] * len(states)

    game = open_dataset("python_policy").environment
    assert batch_rl.collect(right, "python_policy", game=game, steps=60, num_envs=2, seed=1).num_steps == 80


@pytest.mark.parametrize("name", ["stopped", "offline", "named_pqn", "rainbow", "not_sticky"])
def test_version_0_2_0_policies_play(released, name, capsys):
    cli("evaluate", name, "--episodes=2", "--json")
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 2
