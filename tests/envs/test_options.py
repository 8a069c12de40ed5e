"""Modes, difficulties, action sets, stickiness and no-ops hold wherever a game is played."""

import json
import shutil

import ale_py
import numpy as np
import pytest
from helpers import BRIEF, SMALL_ATARI, cli, digests, manifest, train, train_offline

from batch_rl import UserError, atari_environment, make_env, open_dataset
from batch_rl.envs.emulator import Emulator
from batch_rl.tools import resimulate

OPTIONS = {"mode": 1, "difficulty": 1, "noop_max": 30, "sticky_probability": 0.6}
BINDINGS = (
    *(f"Environment.{name}={value}" for name, value in OPTIONS.items()),
    "Environment.full_action_space=True",
)
RUN = (*SMALL_ATARI, "--game=SpaceInvaders", "Runner.num_envs=3", "Runner.num_iterations=2", *BINDINGS)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("options"), *RUN, "Runner.training_steps=100", "Runner.num_workers=2"
    )


def plain_ale(mode, difficulty):
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0)
    ale.loadROM(str(ale_py.roms.get_rom_path("space_invaders")))
    ale.setMode(mode)
    ale.setDifficulty(difficulty)
    return ale


def test_the_log_is_what_ale_itself_gives_with_those_settings(run):
    recorded = manifest(run)
    assert OPTIONS.items() < recorded["environment"].items()
    assert recorded["environment"]["action_ids"] == list(range(18))
    with np.load(run / "meta/meta.0.npz") as sidecar:
        noops, stuck = sidecar["episode_noops"], sidecar["stuck_frames"][sidecar["action_probability"] > 0]
    assert len(set(noops)) > 1 and noops.max() <= 30 and 0.5 < (stuck > 0).mean() < 0.7
    frames = list(resimulate(open_dataset(run).episodes[0]))
    screens = {}
    for settings in ((1, 1), (0, 1), (1, 0)):
        ale = plain_ale(*settings)
        ale.reset_game()
        for action in [0] * noops[0] + [frame.action for frame in frames[1:]]:
            ale.act(ale_py.Action(action))
        screens[settings] = np.array_equal(ale.getScreenRGB(), frames[-1].rgb)
    assert screens == {(1, 1): True, (0, 1): False, (1, 0): False}


def test_they_hold_in_resume_verify_and_rebuild(run, tmp_path):
    """These runs have no workers, so the bytes do not depend on their number either."""
    train(tmp_path / "parts", *RUN, "Runner.training_steps=100", "Runner.num_iterations=1")
    with pytest.raises(UserError, match="mode: 1, not 2"):
        train(tmp_path / "parts", *RUN, "Runner.training_steps=100", "Environment.mode=2")
    assert digests(train(tmp_path / "parts", *RUN, "Runner.training_steps=100")) == digests(run)
    assert cli("verify", run, "--resimulate=all") == 0
    cli("export", run, tmp_path / "compact")
    cli("rebuild", tmp_path / "compact")
    assert digests(tmp_path / "compact") == digests(run)


def test_they_hold_in_evaluation_collect_and_make_env(run, tmp_path, capsys):
    for flags, expected in (((), 30), (("--noop_max=0",), 0)):
        capsys.readouterr()
        cli("evaluate", run, "--episodes=1", "--json", *flags)
        assert json.loads(capsys.readouterr().out)["noop_max"] == expected
    cli("collect", run, tmp_path, "--steps=10", "--num_envs=1")
    assert manifest(tmp_path)["environment"] == manifest(run)["environment"]
    data = open_dataset(run)
    env, emulator = make_env(data, noop_max=0, stack=False), Emulator(data.environment)
    assert env.action_space.n == 18
    np.testing.assert_array_equal(env.reset(seed=0)[0], emulator.reset(0)[0])
    env = make_env(data, sticky_actions=True)
    assert len({env.reset(seed=seed)[0].tobytes() for seed in range(6)}) > 1 and env._spec == data.environment


def test_an_offline_agent_is_evaluated_as_its_data_was_played_unless_told_otherwise(run, tmp_path, capsys):
    options = ("--seed=1", *BRIEF, "Runner.num_iterations=1", "Runner.training_steps=0")
    same, other = (train_offline(tmp_path / m, run, *options, f"Environment.mode={m}") for m in ("None", "3"))
    assert (
        manifest(same)["environment"]
        == manifest(run)["environment"]
        == manifest(other)["environment"] | {"mode": 1}
    )
    assert "Evaluating with mode 3, unlike the data" in capsys.readouterr().out


def test_a_manifest_is_rebuilt_from_the_config_alone(run, tmp_path):
    copy = shutil.copytree(
        run, tmp_path / "run", ignore=shutil.ignore_patterns("manifest.json", "*.[01].npz")
    )
    shutil.copytree(run / "meta", copy / "meta", dirs_exist_ok=True)
    cli("repair", copy)
    assert manifest(copy)["environment"] == manifest(run)["environment"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": 3}, "Breakout has no mode 3. Use one of 0, 4, 8, "),
        ({"difficulty": 2}, "Breakout has no difficulty 2. Use one of 0, 1."),
        ({"sticky_probability": 25}, "below 1, not 25"),
        ({"sticky_probability": 0.1, "sticky_actions": False}, "Sticky actions are off, but"),
        ({"noop_max": 10**6}, "at most 10,000"),
    ],
)
def test_an_invalid_option_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        atari_environment("Breakout", **options)
    with pytest.raises(UserError, match=message):
        train("", "--dry_run", "--game=Breakout", *(f"Environment.{k}={v}" for k, v in options.items()))


def test_lives_are_the_consoles_own(full_size_run, tiny_run):
    episode = next(episode for episode in open_dataset(full_size_run).episodes if not episode.truncated)
    in_memory = {frame.step: frame.ram[57] for frame in resimulate(episode)}
    assert episode.lives[1:].tolist() == [in_memory[step] for step in range(len(episode))]
    assert (episode.lives[0], episode.lives[-1], episode.extras) == (5, 0, {})
    assert open_dataset(tiny_run).episodes[0].lives is None
