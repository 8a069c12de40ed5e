"""A run's folder is checked against the game and seed that it would get by default."""

from pathlib import Path

import pytest
from helpers import BRIEF, SMALL_ATARI, TINY, cli, manifest, train, train_offline

import batch_rl
from batch_rl import UserError
from batch_rl.runs.placing import games_named, seed_named

UNSEEDED = (*TINY[1:], "Runner.num_iterations=1")


@pytest.mark.parametrize(
    ("path", "games", "seed"),
    [
        ("data/Breakout/3", ["Breakout"], 3),
        ("data/breakout/run_03", ["Breakout"], 3),
        ("runs/space_invaders_dqn_seed12", ["SpaceInvaders"], 12),
        ("seed-4/SeaquestNoFrameskip-v4", ["Seaquest"], 4),
        ("out/Qbert-2", ["Qbert"], 2),
        ("runs/agarwal_et_al/20261230", [], None),
        ("runs/gamma_0.9", [], None),
        ("runs/c51", [], None),
        ("Pong/is/far/above/this", [], None),
    ],
)
def test_what_a_path_names(path, games, seed):
    assert (games_named(Path(path)), seed_named(Path(path))) == (games, seed)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ((), "(?s)--game=Breakout.*--seed=3"),
        (("--game=Breakout",), "--seed=3"),
        (("--seed=3",), "--game=Breakout"),
    ],
)
def test_a_folder_of_another_game_or_seed_is_refused(tmp_path, flags, advice):
    with pytest.raises(UserError, match=advice):
        train(tmp_path / "Breakout/3", *flags, config="dqn.gin")
    assert not any(tmp_path.iterdir())


def test_flags_win_over_the_folder_and_its_saved_config_resumes(tmp_path):
    folder = train(tmp_path / "Pong/3", *SMALL_ATARI, "Runner.num_iterations=1", config="random.gin")
    cli(
        "train",
        f"--base_dir={folder}",
        f"--gin_files={folder}/config.gin",
        "--gin_bindings=Runner.num_iterations=2",
    )
    found = manifest(folder)
    assert (found["environment"]["game"], found["seed"], found["iterations"]) == ("Breakout", 1, 2)


@pytest.mark.parametrize("series", ["job_{}", "{}/run"])
def test_the_same_command_in_another_folder_is_no_silent_copy(tmp_path, capsys, series):
    train(tmp_path / series.format(7), *UNSEEDED, config="cartpole.gin")
    with pytest.raises(UserError, match="would be a copy of it"):
        train(tmp_path / series.format(8), *UNSEEDED, config="cartpole.gin")
    train(tmp_path / series.format(8), *UNSEEDED, "--seed=0", config="cartpole.gin")
    train(tmp_path / series.format(9), *UNSEEDED, "Agent.gamma=0.5", config="cartpole.gin")
    train(tmp_path / series.format(7), *UNSEEDED, "Runner.num_iterations=2", config="cartpole.gin")
    assert capsys.readouterr().err == ""
    train(tmp_path / series.format("again"), *UNSEEDED, config="cartpole.gin")
    assert "would be a copy of it" in capsys.readouterr().err


def test_offline_runs_and_collections_may_carry_their_parents_seed_but_no_other(
    tiny_run, atari_run, tmp_path
):
    assert manifest(train_offline(tmp_path / "offline/1", tiny_run, *BRIEF))["iterations"] == 2
    with pytest.raises(UserError, match="--seed=2"):
        train_offline(tmp_path / "offline/2", tiny_run, *BRIEF)
    with pytest.raises(UserError, match="names Pong, but the run would be of Breakout"):
        train_offline(tmp_path / "Pong/1", atari_run, *BRIEF)
    assert cli("collect", tiny_run, tmp_path / "collected/1", "--steps=1") == 0
    with pytest.raises(UserError, match="--seed=2"):
        cli("collect", tiny_run, tmp_path / "collected/2", "--steps=1")
    with pytest.raises(UserError, match="Pass seed=2"):
        batch_rl.collect(lambda states: [0] * len(states), tmp_path / "python/2", game="Pong", steps=1)


def test_nor_do_a_saved_config_or_a_policy_give_a_series_of_copies(tiny_run, tmp_path):
    train = ("train", f"--gin_files={tiny_run}/config.gin", "--gin_bindings=Runner.num_iterations=1")
    for name, command in {"job": (*train, "--base_dir"), "data": ("collect", "--steps=1", tiny_run)}.items():
        cli(*command, tmp_path / f"{name}_1")
        with pytest.raises(UserError, match="would be a copy of it"):
            cli(*command, tmp_path / f"{name}_2")


def test_a_users_name_is_no_game(monkeypatch):
    monkeypatch.setenv("HOME", "/home/phoenix")
    assert games_named(Path("/home/phoenix/runs/first")) == []
