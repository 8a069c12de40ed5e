import itertools

import numpy as np
import pytest
from helpers import (
    SMALL_ATARI,
    cli,
    metrics,
    train,
    train_tiny,
)

from batch_rl import UserError, open_dataset


@pytest.mark.slow
def test_cartpole_is_learned(skilled_run):
    returns = [line["train_return"] for line in metrics(skilled_run)]
    assert returns[0] < 40 and max(returns) > 120


def test_logged_probabilities_follow_epsilon(atari_run):
    episodes = open_dataset(atari_run).episodes
    assert set(episodes[0].action_probabilities[:60]) == {0.25}
    assert sorted(set(episodes[-1].action_probabilities)) == pytest.approx([0.05, 0.85])


def test_epsilon_counts_the_steps_of_all_emulators(tiny_run):
    """Two emulators take 20 steps of warm-up, and epsilon then falls to 0.3 over 60 more."""
    emulators = np.concatenate(
        [np.load(tiny_run / f"meta/meta.{i}.npz")["episode_emulator"] for i in range(5)]
    )
    episodes = itertools.compress(open_dataset(tiny_run).episodes, emulators == 0)
    chosen = np.concatenate([episode.action_probabilities for episode in episodes])
    epsilons = 2 * np.minimum(chosen, 1 - chosen)  # Of CartPole's two actions, the worse has half of epsilon.
    assert len(chosen) > 40
    assert epsilons == pytest.approx(np.interp(2 * np.arange(len(chosen)), [20, 80], [1, 0.3]))


@pytest.mark.parametrize("limit", [1, 2, 3, 10, 13, 16])
def test_short_episodes_that_end_on_block_and_iteration_boundaries(tmp_path, limit):
    options = (
        f"Runner.max_steps_per_episode={limit}",
        f"Runner.training_steps={2 * limit}",
        "Runner.num_iterations=2",
    )
    data = open_dataset(train(tmp_path, *SMALL_ATARI, *options, "Agent.min_replay_history=0"))
    assert [(len(episode), episode.truncated) for episode in data.episodes] == [(limit, True)] * 4
    assert not next(data.batches(seed=0)).terminal.any()
    assert cli("verify", tmp_path) == 0


def test_policies_are_saved_every_tenth_iteration_and_last(tmp_path):
    train(
        tmp_path,
        "Runner.num_iterations=13",
        "Runner.training_steps=1",
        "Runner.evaluation_steps=0",
        config="cartpole.gin",
    )
    assert sorted(int(path.name.split(".")[1]) for path in (tmp_path / "policies").iterdir()) == [0, 10, 12]


def test_an_environment_that_cannot_be_played_is_refused(tmp_path):
    with pytest.raises(UserError, match="Discrete actions"):
        train(tmp_path, "Environment.gym_id='Pendulum-v1'", config="cartpole.gin")
    with pytest.raises(UserError, match="only to Atari"):
        train(tmp_path, "--sticky_actions", config="cartpole.gin")


@pytest.mark.parametrize("flags", [["--dry_run"], []])
def test_too_many_no_ops_for_evaluation_are_refused_before_anything_is_written(tmp_path, flags):
    with pytest.raises(UserError, match="at most 10,000"):
        train_tiny(tmp_path, "Runner.eval_noop_max=20000", *flags)
    assert not list(tmp_path.iterdir())


def test_a_behaviour_policy_needs_a_network(cartpole_run, tmp_path):
    with pytest.raises(UserError, match="random agent cannot play"):
        train(tmp_path, f"Runner.behaviour_policy='{cartpole_run}'", config="random.gin")
    with pytest.raises(UserError, match="must be a Flax module"):
        train(tmp_path, "Agent.network=@dqn_loss", config="cartpole.gin")
    assert not list(tmp_path.iterdir())


def test_the_agent_acts_on_its_newest_weights_and_not_on_the_targets(tmp_path):
    def actions(name, warm_up):
        options = (
            *("Runner.num_iterations=1", "Runner.training_steps=200", "Runner.evaluation_steps=0"),
            *("Agent.epsilon_schedule='constant'", "Agent.target_update_period=1e6"),
        )
        train(tmp_path / name, *options, f"Agent.min_replay_history={warm_up}", config="cartpole.gin")
        return [episode.actions.tolist() for episode in open_dataset(tmp_path / name).episodes]

    assert actions("learning", 10) != actions("still", 1000)
