"""PQN and lost lives, in whole runs."""

import jax
import numpy as np
import pytest
from helpers import (
    SMALL_ATARI,
    assert_same_weights,
    cli,
    digests,
    last_weights,
    manifest,
    metrics,
    train,
)
from torsos import STRIDED

import batch_rl
from batch_rl import UserError, open_dataset
from batch_rl.config.load import load_config

SMALL_PQN = (
    "--game=Breakout",
    "--seed=1",
    "Environment.screen_size=36",
    "Runner.num_envs=3",
    "Runner.num_workers=0",
    "Runner.num_iterations=3",
    "Runner.training_steps=250",
    "Runner.max_steps_per_episode=140",
    "Agent.rollout_length=16",
    "Agent.batch_size=24",
    "Agent.epsilon_decay_period=500",
    "Agent.epsilon_train=0.4",
    "Agent.bootstrap_on_timeout=True",
)
LIVES = "Environment.terminal_on_life_loss=True"


@pytest.fixture(scope="module")
def pqn_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("pqn"), *SMALL_PQN, config="pqn.gin")


def test_one_torso_binding_leaves_pqns_other_choices_alone():
    torso = load_config(["configs/pqn.gin"], ["NatureTorso.motion_gain=4"]).agent.torso()
    assert (torso.padding, torso.layer_norm, torso.motion_gain) == ("VALID", True, 4)
    torso = load_config(["configs/pqn.gin"], ["NatureTorso.layer_norm=False"]).agent.torso()
    assert (torso.padding, torso.layer_norm) == ("VALID", False)


def test_pqn_gin_is_the_published_recipe_and_so_is_the_name_alone():
    config = load_config(["configs/pqn.gin"])
    agent, optimizer = config.agent, config.optimizer
    assert (config.runner.num_envs, agent.rollout_length, agent.rollout_epochs, agent.batch_size) == (
        128,
        32,
        2,
        128,
    )
    assert (agent.q_lambda, agent.gamma, agent.epsilon_train, agent.epsilon_decay_period) == (
        0.65,
        0.99,
        1e-3,
        5e6,
    )
    assert (optimizer.name, optimizer.learning_rate, optimizer.max_grad_norm) == ("radam", 2.5e-4, 10)
    network = agent.network(num_actions=6)
    layers = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 84, 84, 4), np.uint8))["params"]
    assert layers["NatureTorso_0"]["Dense_0"]["kernel"].shape == (3136, 512)
    assert [layers["NatureTorso_0"][f"LayerNorm_{i}"]["scale"].size for i in range(4)] == [32, 64, 64, 512]
    named = load_config(
        [], ["Runner.num_envs=128"], agent_name="pqn", overrides={"Environment.game_name": "Pong"}
    )
    assert (named.optimizer, named.agent.uses_rollouts, named.bindings["Agent.network"]) == (
        optimizer,
        True,
        "@PQNNetwork",
    )


def test_every_step_is_logged_with_its_probability_and_every_rollout_is_learned_twice(pqn_run):
    lines, data = metrics(pqn_run), open_dataset(pqn_run)
    assert sum(line["updates"] for line in lines) == (lines[-1]["steps"] // 3 - 1) // 16 * 4
    assert data.episodes[0].action_probabilities[0] == 0.25
    last = data.episodes[-1].action_probabilities[-20:]
    assert set(np.round(np.float64(last), 5)) == {0.1, 0.7}
    assert manifest(pqn_run)["protocol"].startswith("not the 2019 protocol")
    with np.load(pqn_run / "checkpoints/checkpoint.2.npz") as saved:
        assert not [name for name in saved if "target" in name]


def test_a_run_resumes_to_the_same_bytes_in_mid_rollout(pqn_run, tmp_path):
    for iterations in (1, 2, 3):
        train(tmp_path, *SMALL_PQN, f"Runner.num_iterations={iterations}", config="pqn.gin")
    assert all(line["steps"] // 3 % 16 for line in metrics(tmp_path)[:2])
    assert digests(tmp_path) == digests(pqn_run)
    assert_same_weights(tmp_path, pqn_run)


@pytest.mark.slow
def test_the_accelerator_path_learns_what_the_kernels_learn(tmp_path):
    """With epsilon at 1, both paths see the same steps."""
    runs = [
        train(
            tmp_path / path,
            *SMALL_PQN,
            "Agent.epsilon_train=1",
            "Runner.num_iterations=1",
            f"Runner.compute_path={path}",
            config="pqn.gin",
        )
        for path in ("auto", "accelerator")
    ]
    assert metrics(runs[0])[0]["loss"] == pytest.approx(metrics(runs[1])[0]["loss"], rel=1e-3)
    for ours, theirs in zip(*(last_weights(run).values() for run in runs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
def test_a_pqn_policy_is_evaluated_and_collected_from(pqn_run, tmp_path, capsys):
    assert cli("evaluate", pqn_run, "--episodes=1") == cli("collect", pqn_run, tmp_path, "--steps=10") == 0
    assert "Ignored" not in capsys.readouterr().out


@pytest.mark.slow
def test_pqn_learns_cartpole(tmp_path):
    settings = """Runner.num_envs=8 Runner.num_iterations=5 Runner.training_steps=5000 Runner.evaluation_steps=0
        Agent.rollout_length=16 Agent.batch_size=32 Agent.rollout_epochs=4 Agent.epsilon_decay_period=10000
        Agent.epsilon_train=0.1 Agent.bootstrap_on_timeout=True Optimizer.learning_rate=1e-3"""
    bindings = ["Agent.name='pqn'", "Environment.gym_id='CartPole-v1'", *settings.split()]
    returns = [line["train_return"] for line in batch_rl.train(tmp_path, gin_bindings=bindings, seed=1)]
    assert returns[0] < 60 and max(returns) > 150


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Agent.batch_size=100", "4,096 steps .* whole batches of 100"),
        ("Agent.rollout_length=10000", "the limit is 1,000,000"),
    ],
)
def test_rollouts_that_cannot_work_are_refused(tmp_path, binding, message):
    with pytest.raises(UserError, match=message):
        batch_rl.train(tmp_path, gin_files="configs/pqn.gin", gin_bindings=[binding])


@pytest.mark.parametrize(
    ("agent", "binding"), [("pqn", "Agent.update_period=8"), ("dqn", "Agent.q_lambda=0.5")]
)
def test_settings_of_the_other_kind_of_replay_are_refused(agent, binding):
    with pytest.raises(
        UserError, match=f"would have no effect: the online {agent} agent has no such setting"
    ):
        train("", "--dry_run", binding, config=f"{agent}.gin")


def test_lost_lives_change_what_is_learned_and_not_what_is_logged(tmp_path):
    random_play = "Agent.epsilon_train=1", "Runner.max_steps_per_episode=400", "Agent.update_horizon=2"
    options = (
        *SMALL_ATARI,
        *STRIDED,
        *random_play,
        "Runner.num_iterations=2",
        "Agent.replay_capacity=2000",
    )
    whole, plain = train(tmp_path / "whole", *options, LIVES), train(tmp_path / "plain", *options)
    assert digests(whole) == digests(plain)
    assert metrics(whole)[1]["loss"] != metrics(plain)[1]["loss"]

    # One emulator, so a step's tick is its place in the data.
    changes = np.concatenate([np.diff(episode.lives) for episode in open_dataset(whole).episodes])
    lost = np.flatnonzero(changes < 0).tolist()
    with np.load(whole / "checkpoints/checkpoint.1.npz") as saved:
        assert saved["replay/lost_lives"][:, 1].tolist() == lost and len(lost) >= 10

    parts = train(tmp_path / "parts", *options, LIVES, "Runner.num_iterations=1")
    with pytest.raises(UserError, match="terminal_on_life_loss: True, not False"):
        train(parts, *options)
    assert_same_weights(train(parts, *options, LIVES), whole)
