"""What a fixed policy logs is a fair sample of its play, although short episodes end first."""

import numpy as np
import pytest
from helpers import TINY, cli, digests, metrics, train
from torsos import STRIDED

from batch_rl import open_dataset
from batch_rl.agents.policy import Policy

# Random play of CartPole lasts 22.2 steps on average, with a deviation of 11.8. The first episodes to end last 9 or 10.
RANDOM_LENGTH = pytest.approx(22.2, abs=4)
MANY = ("Runner.num_envs=128", "Runner.training_steps=100", "Runner.num_iterations=2")


def test_a_collection_on_many_emulators_has_the_policys_own_mean(tiny_run, tmp_path):
    cli("collect", tiny_run, tmp_path, "--num_envs=128", "--steps=100", "--epsilon=1")
    data = open_dataset(tmp_path)
    assert data.num_episodes == 128 and data.returns.mean() == RANDOM_LENGTH
    assert data.returns[:64].mean() == pytest.approx(22.2, abs=5)  # Nor are the first of them the shortest.


def test_so_has_each_shard_of_random_play_and_its_score(tmp_path):
    game = (
        "Environment.game_name=None",
        "Environment.sticky_actions=None",
        "Environment.gym_id='CartPole-v1'",
    )
    train(tmp_path, TINY[0], *game, *MANY, config="random.gin")
    for line in metrics(tmp_path):
        assert (line["train_episodes"], line["train_return"]) == (128, RANDOM_LENGTH)
    assert metrics(tmp_path)[-1]["steps"] == open_dataset(tmp_path).num_steps


def test_an_emulator_that_waited_for_the_next_shard_shows_the_policy_its_first_frame(tmp_path, monkeypatch):
    seen, preferences = set(), Policy.preferences

    def spy(self, weights, states, *more):
        seen.update(state.tobytes() for state in states)
        return preferences(self, weights, states, *more)

    monkeypatch.setattr(Policy, "preferences", spy)
    source = train(
        tmp_path / "source",
        "--game=Breakout",
        "--seed=1",
        "Environment.screen_size=24",
        *STRIDED,
        *("Runner.num_iterations=1", "Runner.training_steps=1", "Runner.evaluation_steps=0"),
    )
    options = ("--num_envs=3", "--epsilon=0.9", "--shard_steps=10")
    cli("collect", source, tmp_path / "whole", *options, "--steps=20")
    episodes = open_dataset(tmp_path / "whole").episodes
    assert len(episodes) == 6 and len({len(episode.actions) for episode in episodes[:3]}) > 1
    for episode in episodes:
        frames = np.pad(episode.observations[:-1], [(3, 0), (0, 0), (0, 0)])
        assert all(frames[t : t + 4].tobytes() in seen for t in range(len(episode.actions)))
    for steps in (10, 20):
        cli("collect", source, tmp_path / "parts", *options, f"--steps={steps}")
    assert digests(tmp_path / "parts") == digests(tmp_path / "whole")
    assert cli("verify", tmp_path / "whole", "--resimulate=all") == 0
