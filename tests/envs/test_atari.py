import dataclasses

import ale_py
import cv2
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import run_with, train

from batch_rl import UserError, atari_environment, make_env, open_dataset
from batch_rl.config.environment import online_environment
from batch_rl.config.load import load_config, shorthands
from batch_rl.envs.atari import AtariEmulator, _load, _rom_path
from batch_rl.envs.emulator import Emulator, stuck_frames
from batch_rl.envs.games import GAMES, parse_game
from batch_rl.envs.gym import atari_note, gym_environment
from batch_rl.tools import executed_actions


@pytest.mark.parametrize(
    "typed",
    ["ms_pacman", "ms-pacman", "mspacman", "ALE/MsPacman-v5", "Ms. Pac-Man", "MsPacmanNoFrameskip-v4"],
)
def test_spellings_of_a_game(typed):
    assert parse_game(typed).name == "MsPacman"


def test_bad_games():
    assert parse_game("RiverRaid").name == "Riverraid"
    with pytest.raises(UserError, match="Did you mean Breakout"):
        parse_game("Brekout")
    with pytest.raises(UserError, match="no one-player game"):
        parse_game("Combat")


def test_there_are_sixty_games():
    assert len(set(GAMES)) == 60


def test_stuck_frames_by_hand():
    draws = np.array([0.9, 0.25, 0.24, 0.06, 0.015, 0.003])
    assert stuck_frames(atari_environment("Pong"), draws).tolist() == [0, 0, 1, 2, 3, 4]
    assert not stuck_frames(atari_environment("Pong", sticky_actions=False), np.zeros(3)).any()


def test_a_step_that_sticks_throughout_is_ales_own_stickiness():
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 1.0)
    ale.loadROM(str(_rom_path("Pong")))
    ale.reset_game()
    ours = AtariEmulator(atari_environment("Pong"))
    ours.reset(0)
    for _ in range(30):
        ours.step(2, 4)
        for _ in range(4):
            ale.act(ale_py.Action.RIGHT)
    np.testing.assert_array_equal(ours.ale.getRAM(), ale.getRAM())


def test_the_held_action_is_the_last_one_executed():
    ours, ale = AtariEmulator(atari_environment("Pong")), _load("Pong")
    ours.reset(0)
    ale.reset_game()
    noop, right, left = ale_py.Action.NOOP, ale_py.Action.RIGHT, ale_py.Action.LEFT
    script = [(0, 0, [noop] * 4)] * 20 + [
        (2, 1, [noop, *[right] * 3]),
        (3, 4, [right] * 4),
        (0, 2, [right, right, noop, noop]),
        (3, 0, [left] * 4),
    ]
    for action, stuck, executed in script:
        ours.step(action, stuck)
        for frame_action in executed:
            ale.act(frame_action)
        np.testing.assert_array_equal(ours.ale.getRAM(), ale.getRAM())


@pytest.mark.parametrize(("flag", "share"), [("--sticky_actions", 0.25), ("--nosticky_actions", 0)])
def test_share_of_first_frames_that_keep_the_old_action(tmp_path, flag, share):
    train(
        tmp_path,
        flag,
        "Runner.num_iterations=1",
        "Runner.training_steps=1500",
        "Runner.num_workers=0",
        config="random.gin",
    )
    data = open_dataset(tmp_path)
    kept = []
    for episode in data.episodes:
        executed, chosen = executed_actions(episode), np.take(data.environment.action_ids, episode.actions)
        kept += (executed[1:, 0] == executed[:-1, -1])[chosen[1:] != executed[:-1, -1]].tolist()
    assert np.mean(kept) == pytest.approx(share, abs=0.04 if share else 0)


def test_without_frame_skip_each_observation_is_the_current_screen():
    emulator = AtariEmulator(atari_environment("Breakout", frame_skip=1))
    emulator.reset(0)
    over = False
    while not over:
        frame, _, over, _ = emulator.step(1, 0)
        screen = cv2.resize(emulator.ale.getScreenGrayscale(), (84, 84), interpolation=cv2.INTER_AREA)
        np.testing.assert_array_equal(frame, screen)


def test_another_rom_is_refused_showing_both():
    with pytest.raises(UserError, match=r"ROM 0123.*installed one is f34f08e5"):
        make_env(dataclasses.replace(atari_environment("Breakout"), rom_md5="0123"))


@pytest.mark.filterwarnings("ignore")
def test_make_env_is_a_gymnasium_environment_that_replays_the_data(tmp_path):
    options = (
        "--game=Assault",
        "--nosticky_actions",
        "Runner.num_iterations=1",
        "Runner.training_steps=1",
        "Runner.max_steps_per_episode=40",
    )
    data = open_dataset(train(tmp_path, *options, config="random.gin"))
    check_env(make_env(data, sticky_actions=True, noop_max=5))
    env, episode = make_env(data, render_mode="rgb_array"), data.episodes[0]
    state, _ = env.reset(seed=3)
    assert state.shape == (84, 84, 4) and not state[..., :3].any()
    for step, action in enumerate(episode.actions):
        np.testing.assert_array_equal(state[..., -1], episode.observations[step])
        state, reward, over, truncated, _ = env.step(action)
        assert (reward, over, truncated) == (episode.raw_rewards[step], False, step == 39)
    assert env.render().shape == (210, 160, 3)


def test_a_game_that_ends_on_its_last_allowed_step_was_not_cut_off():
    def play(limit):
        emulator = Emulator(atari_environment("Breakout", max_episode_steps=limit))
        emulator.reset(0)
        for steps in range(1, limit + 1):
            _, _, ended, truncated = emulator.step(1, 0)
            if ended:
                return steps, truncated

    length, _ = play(1000)
    assert [play(length), play(length - 1)] == [(length, False), (length - 1, True)]


def test_an_ids_sticky_setting_holds_in_python_as_in_gin():
    ids = ("Pong", "PongNoFrameskip-v0", "PongNoFrameskip-v4")
    assert [atari_environment(name).sticky_probability for name in ids] == [0.25, 0.25, 0]
    with pytest.raises(UserError, match="means sticky actions off"):
        atari_environment("PongNoFrameskip-v4", sticky_actions=True)


@pytest.mark.parametrize(
    ("name", "sticky", "skip"),
    [("ALE/Breakout-v5", 0.25, 4), ("BreakoutNoFrameskip-v4", 0, 1), ("Breakout-v0", 0.25, 0)],
)
def test_an_atari_game_through_gymnasium_records_its_true_settings(name, sticky, skip):
    spec = gym_environment(f"ale_py:{name}", 1, 100)
    assert (spec.sticky_probability, spec.frame_skip) == (sticky, skip)
    assert "Environment.game_name" in atari_note(spec)


@pytest.mark.parametrize(
    ("typed", "skip", "sticky"),
    [
        ("SpaceInvadersDeterministic-v4", 3, 0),
        ("SpaceInvadersDeterministic-v0", 3, 0.25),
        ("BreakoutDeterministic-v4", 4, 0),
        ("SpaceInvadersNoFrameskip-v4", 4, 0),
        ("ale_py:ALE/Pong-v5", 4, 0.25),
    ],
)
def test_an_ids_frame_skip_is_honoured(typed, skip, sticky):
    from_gin = online_environment(load_config(overrides=shorthands(game=typed)))
    assert (from_gin.frame_skip, from_gin.sticky_probability) == (skip, sticky)
    assert from_gin == atari_environment(typed)


def test_a_frame_skip_that_cannot_be_honoured_is_refused():
    for typed in ("Breakout-v4", "Breakout-v0"):
        with pytest.raises(UserError, match=f"2 to 4 frames at random.*BreakoutNoFrameskip-{typed[-2:]}"):
            atari_environment(typed)
    with pytest.raises(UserError, match="means a frame skip of 3, but it is set to 4"):
        atari_environment("SpaceInvadersDeterministic-v4", frame_skip=4)


@pytest.mark.slow
def test_the_atari_wrappers_of_stable_baselines3_work():
    script = """
import json, batch_rl
from stable_baselines3.common import atari_wrappers as w
env = batch_rl.make_env(batch_rl.atari_environment("Breakout"))
env = w.ClipRewardEnv(w.FireResetEnv(w.EpisodicLifeEnv(w.NoopResetEnv(env, noop_max=3))))
env.reset(seed=0)
lives = []
while len(lives) < 3:
    if env.step(0)[2]:
        lives.append(env.unwrapped.ale.lives())
        env.reset()
print(json.dumps([env.unwrapped.get_action_meanings(), lives]))
"""
    assert run_with("stable_baselines3", script) == [["NOOP", "FIRE", "RIGHT", "LEFT"], [4, 3, 2]]
