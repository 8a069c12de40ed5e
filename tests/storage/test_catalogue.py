"""Names in the catalogue stand for folders. These tests put small runs in its place."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from helpers import BRIEF, as_flags, assert_same_steps, cli, digests, manifest, train_offline

import batch_rl
from batch_rl import UserError
from batch_rl.storage import catalogue


@pytest.fixture(autouse=True)
def shipped(full_size_run, tmp_path, monkeypatch, cache):
    root = tmp_path / "package/catalogue"
    cli("export", full_size_run, root / "breakout-expert")
    for name in ("breakout-mixed-nosticky", "battlezone-best", ".alien-expert.partial"):
        shutil.copytree(root / "breakout-expert", root / name)
    monkeypatch.setattr(catalogue, "CATALOGUE", root)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = digests(root, "**/*")
    yield root
    assert digests(root, "**/*") == before


@pytest.mark.parametrize(
    "typed", ["battlezone-best", " BattleZone-Best", "battle_zone_best", Path("battle-zone-best")]
)
def test_a_name_as_users_type_it(shipped, typed):
    assert batch_rl.load(typed).runs == batch_rl.open_dataset([typed]).runs == [shipped / "battlezone-best"]


def test_a_folder_of_that_name_wins(tiny_run):
    shutil.copytree(tiny_run, "breakout-expert")
    assert batch_rl.load("breakout-expert").environment.game == "CartPole-v1"


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("breakout-expert-v0", "d4rl-atari's name for a part of the 2019.*Its own breakout-expert is"),
        ("battle-zone-expert-v4", "2019.*Its own battlezone-best is"),
        ("alien-mixed-v0", "2019.*`batch-rl datasets` lists"),
        ("battlezone-expert", "falls short of the 2019 agent's, and is called battlezone-best"),
        ("breakout-medium", "That game has breakout-expert, breakout-mixed-nosticky"),
        ("breakout-random-v0", "That game has breakout-expert, breakout-mixed-nosticky"),
        ("Breakout", "Did you mean breakout-expert or breakout-mixed-nosticky"),
        ("brekout-expert", r"Did you mean breakout-expert\?"),
        ("breakout-exprt", r"Did you mean breakout-expert\?"),
        ("alien-expert", "`batch-rl datasets` lists"),
        ("./breakout-expert", "here/breakout-expert does not exist"),
        ("data", "here/data does not exist"),
    ],
)
def test_another_name_is_refused_with_the_one_to_take(typed, message):
    with pytest.raises(UserError, match=message):
        batch_rl.load(typed)


def test_the_list(full_size_run, capsys):
    data = batch_rl.open_dataset(full_size_run)
    capsys.readouterr()
    cli("datasets", "--json")
    assert json.loads(capsys.readouterr().out)[1] == {
        "name": "breakout-expert",
        "game": "Breakout",
        "steps": data.num_steps,
        "episodes": data.num_episodes,
        "mean_return": pytest.approx(data.returns.mean()),
        "sticky_actions": True,
    }
    cli("datasets")
    assert capsys.readouterr().out.splitlines()[2].split()[:3] == [
        "breakout-expert",
        "Breakout",
        f"{data.num_steps:,}",
    ]


def test_every_command_takes_a_name_and_leaves_the_package_alone(full_size_run, cache, capsys):
    name = "breakout-expert"
    for command in ("inspect", "verify", "status"):
        assert cli(command, name) == 0
    assert cli("render", name, "--max_steps=5") == cli("export", name, "copy") == 0
    assert cli("derive", name, "small", "--screen_size=16", "--subset=first:1%") == 0
    assert not cache.exists()
    assert cli("rebuild", name) == 0 and "should take about" in capsys.readouterr().out
    assert cli("rebuild", name) == 0 and "should take about" not in capsys.readouterr().out
    assert_same_steps(batch_rl.open_dataset("copy"), batch_rl.open_dataset(full_size_run))
    assert batch_rl.open_games([name]).names == ["Breakout"]
    assert cli("repair", name) == 1 and "is a part of batch_rl" in capsys.readouterr().err
    with pytest.raises(UserError, match="has no saved policy"):
        cli("evaluate", name)
    with pytest.raises(UserError, match="comes with batch_rl"):
        cli("pull", name, "pulled")


def test_a_search_passes_over_the_catalogue(shipped, tiny_run, cache, capsys):
    own = shutil.copytree(tiny_run, shipped.parent / "data/1")
    assert batch_rl.open_dataset(shipped.parent).runs == [own]
    assert cli("rebuild", shipped.parent) == cli("repair", shipped.parent) == 0 and not cache.exists()


@pytest.mark.parametrize("link", ["0", "2"])
def test_a_link_to_a_shipped_dataset_does_not_hold_up_the_runs_beside_it(
    link, shipped, full_size_run, capsys
):
    cli("export", full_size_run, "data/1")
    Path("data", link).symlink_to(shipped / "breakout-expert")
    assert cli("rebuild", "data") == 0 and digests(Path("data/1")) == digests(full_size_run)
    assert cli("repair", "data") == 1 and "data/1: nothing to repair" in capsys.readouterr().out


def test_no_command_hides_the_name_that_it_reads():
    name, config = "breakout-expert", "--gin_files=configs/offline/bc.gin"
    for command in (
        ["train-offline", f"--replay_dir={name}", f"--base_dir={name}/bc", config],
        ["launch", f"--replay_root={name}", f"--root={name}", config],
        ["derive", name, name],
        ["export", name, name],
        ["export", name, name, "--format=d4rl_atari"],
    ):
        with pytest.raises(UserError, match=f"would hide the dataset.*such as runs/{name}"):
            cli(*command)
    os.mkdir(name)
    with pytest.raises(UserError, match="hides batch_rl's dataset of that name"):
        batch_rl.load(name)


def test_a_folder_is_not_taken_to_name_the_seed_of_a_shipped_dataset(shipped):
    assert manifest(shipped / "breakout-expert")["seed"] == 1
    with pytest.raises(UserError, match="names the seed 1, but the run would have seed 0"):
        train_offline(Path("runs/Breakout/1"), "breakout-expert", *BRIEF)


def test_a_note_on_a_sweep_says_which_runs_ignore_a_binding(capsys):
    flags = "--root=runs", "--replay_root=breakout-expert", "--seeds=1", "--dry_run"
    sweep = "--sweep=gin_files=configs/offline/cql.gin,configs/offline/bc.gin"
    assert cli("launch", *flags, sweep, *as_flags([*BRIEF, "cql_loss.minq_weight=4"])) == 0
    assert re.findall(r"Ignoring cql_loss.* One such run is in (\S+)\.", capsys.readouterr().out) == [
        "gin_files=bc"
    ]


def test_an_offline_run_records_the_name_and_resumes_after_the_package_has_moved(
    shipped, tmp_path, monkeypatch
):
    run = train_offline(Path("run"), "breakout-expert", "--seed=1", "--subset=20%", *BRIEF)
    assert [parent["path"] for parent in manifest(run)["parents"]] == ["breakout-expert"]
    monkeypatch.setattr(catalogue, "CATALOGUE", shutil.copytree(shipped, tmp_path / "moved"))
    train_offline(run, "breakout-expert", "--seed=1", "--subset=20%", *BRIEF, "Runner.num_iterations=3")
    assert manifest(run)["iterations"] == 3


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_launch_gives_every_seed_the_one_dataset(is_folder, full_size_run, capsys):
    if is_folder:
        shutil.copytree(full_size_run, "breakout-expert")
    flags = (
        "--root=runs",
        "--replay_root=breakout-expert",
        "--gin_files=configs/offline/bc.gin",
        "--seeds=1-2",
    )
    assert cli("launch", *flags, *as_flags(BRIEF), "--dry_run") == 0
    jobs = [line for line in capsys.readouterr().out.splitlines() if "--replay_dir" in line]
    assert len(jobs) == 2 and all("breakout-expert" in job for job in jobs)
    assert (f"--replay_dir={os.getcwd()}/breakout-expert " in jobs[0]) == is_folder
    with pytest.raises(UserError, match="of Breakout alone"):
        cli("launch", *flags, "--games=Pong", "--dry_run")


def test_an_online_launch_plays_the_game_of_its_one_dataset(tiny_run, capsys):
    flags = "--root=runs", "--online", "--seeds=1", "--gin_bindings=Agent.offline_share=0.5", "--dry_run"
    assert cli("launch", *flags, "--replay_root=breakout-expert", "--gin_files=configs/dqn.gin") == 0
    assert re.search(r"baselines.train .*runs/Breakout/1 .*--game=Breakout", capsys.readouterr().out)
    assert cli("launch", *flags, f"--replay_root={tiny_run}", "--gin_files=configs/cartpole.gin") == 0
    (job,) = re.findall(r"baselines.train .*runs/CartPole-v1/1 .*", capsys.readouterr().out)
    assert f"--replay_dir={tiny_run} " in job and "--game" not in job


def test_a_launch_sweeps_over_names_and_folders(full_size_run, capsys):
    shutil.copytree(full_size_run, "data/own/Breakout/1")
    flags = "--root=runs", "--gin_files=configs/offline/bc.gin", "--seeds=1", *as_flags(BRIEF), "--dry_run"
    assert cli("launch", *flags, "--sweep=replay_root=breakout-expert,data/own/") == 0
    printed = capsys.readouterr().out
    assert re.findall(r"In (\S+), Breakout/1 learns from", printed) == ["breakout-expert", "data/own/"]
    jobs = re.findall(r"^(\S+): .* --replay_dir=\S*/(\S+) ", printed, re.M)
    assert jobs == [
        ("replay_root=breakout-expert/Breakout/1", "breakout-expert"),
        ("replay_root=own/Breakout/1", "1"),
    ]
    with pytest.raises(UserError, match="The sweep changes nothing"):
        cli("launch", *flags, "--sweep=replay_root=breakout-expert,Breakout_Expert")
