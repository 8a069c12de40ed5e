"""The shipped methods learn, resume exactly, and give the same updates on the kernels as on XLA."""

import jax
import numpy as np
import pytest
from helpers import SMALL_ATARI, assert_same_weights, digests, train

import batch_rl
from batch_rl import open_dataset
from batch_rl.agents.compute import Compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config
from batch_rl.dataset.reader import step_index

pytestmark = pytest.mark.slow

SMALL = {
    "iqn": [
        f"IQNNetwork.{b}"
        for b in (
            "hidden_sizes=[64]",
            "hidden_size=64",
            "num_levels=8",
            "num_target_levels=8",
            "num_acting_levels=8",
        )
    ],
    "rainbow": ["CategoricalNetwork.vmax=100"],
    "full_rainbow": [f"FullRainbowNetwork.{b}" for b in ("vmax=100", "hidden_sizes=[64]", "hidden_size=64")],
    "munchausen": [],
    "dr3": [],
}
CARTPOLE = (
    "Runner.seed=1",
    "Runner.num_iterations=20",
    "Environment.game_name=None",
    "Environment.sticky_actions=None",
    "Agent.target_update_period=200",
    "Agent.batch_size=64",
    "Agent.update_period=2",
    "Agent.bootstrap_on_timeout=True",
    "Optimizer.learning_rate=1e-3",
    "Runner.training_steps=1000",
    "Runner.evaluation_steps=1",
)


class Learned(Exception):
    pass


def assert_learns(train, folder, config, *bindings, **options):
    def stop_when_good(metrics):
        if metrics["eval_return"] > 120:  # Random play scores 22.
            raise Learned

    with pytest.raises(Learned):
        train(
            folder,
            gin_files=config,
            gin_bindings=[*CARTPOLE, *bindings],
            on_iteration=stop_when_good,
            **options,
        )


@pytest.mark.parametrize("name", ["iqn", "rainbow", "full_rainbow", "munchausen"])
def test_it_learns_cartpole_online(tmp_path, name):
    online = (
        "Environment.gym_id='CartPole-v1'",
        "Agent.min_replay_history=500",
        "Agent.epsilon_decay_period=3000",
    )
    options = (*online, "Agent.replay_capacity=20000", "Runner.num_envs=4", *SMALL[name])
    assert_learns(batch_rl.train, tmp_path, f"configs/{name}.gin", *options)


def test_dr3_learns_cartpole_offline(skilled_run, tmp_path):
    assert_learns(batch_rl.train_offline, tmp_path, "configs/offline/dr3.gin", replay_dir=skilled_run)


def test_noisy_rainbow_resumes_exactly_and_explores_with_its_noise(tmp_path):
    options = (
        *SMALL_ATARI,
        "Runner.num_iterations=2",
        "Runner.training_steps=70",
        "Agent.epsilon_train=0",
        "Agent.augment=@random_shift",
        *(binding for binding in SMALL["full_rainbow"] if "hidden_sizes" not in binding),
    )
    whole = train(tmp_path / "whole", *options, config="full_rainbow.gin")
    train(tmp_path / "parts", *options, "Runner.num_iterations=1", config="full_rainbow.gin")
    assert digests(train(tmp_path / "parts", *options, config="full_rainbow.gin")) == digests(whole)
    assert_same_weights(tmp_path / "parts", whole)
    assert len(np.unique(np.concatenate([episode.actions for episode in open_dataset(whole).episodes]))) > 1


@pytest.mark.parametrize("name", ["offline/iqn", "full_rainbow", "offline/dr3"])
def test_the_kernels_take_xlas_steps(library, atari_run, name):
    data, bindings = open_dataset(atari_run), ["Environment.game_name='Breakout'", "Optimizer.name='adamw'"]
    config = load_config([f"configs/{name}.gin"], [*bindings, *SMALL[name.removeprefix("offline/")]])
    batches = step_index(data).gather(np.arange(96), config.agent.update_horizon, 0.99).result()
    rng, moves = np.random.default_rng(0), []
    # No bias is 0, or a black patch would sit on ReLU's kink, where the two paths may take different sides.
    policies = [Policy(config.agent, data.environment, Compute(path)) for path in ("sparse", "xla")]
    start = jax.tree.map(lambda w: rng.standard_normal(w.shape, np.float32) / 25, policies[0].weight_shapes())
    for policy in policies:
        learner = Learner(config.agent, config.optimizer, policy, 0)
        learner.initialise(start)
        learner.learn(batches, [4, 8, 12])
        moves.append(jax.tree.leaves(jax.tree.map(np.subtract, learner.weights, start)))
    for sparse, xla in zip(*moves, strict=True):
        assert np.linalg.norm(sparse - xla) <= 0.02 * np.linalg.norm(xla)
