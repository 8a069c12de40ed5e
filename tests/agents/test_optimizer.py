"""The optimiser's settings, on steps that are worked by hand."""

import gin
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BRIEF, assert_same_weights, last_weights, train_offline

from batch_rl import UserError, atari_environment
from batch_rl.config.load import load_config
from batch_rl.config.unread import check_reads


@gin.configurable
def plain_sgd(rate=0.5):
    return optax.sgd(rate)


@gin.configurable
def halving():
    return optax.exponential_decay(0.8, 1, 0.5)


@gin.configurable
def exotic():
    """Its state has a random key, and moments in bfloat16."""
    rule = optax.chain(optax.add_noise(0.01, 0.5, 0), optax.lion(1e-3, mu_dtype=jnp.bfloat16))
    return optax.MultiSteps(rule, 4)


@gin.configurable
def wants_the_loss():
    return optax.contrib.reduce_on_plateau()


@gin.configurable
def needs_a_rate(rate):
    return optax.sgd(rate)


@gin.configurable
def schedule_free():
    """Its state has a second copy of the weights."""
    return optax.contrib.schedule_free_sgd(1e-9)


def steps(bindings, gradient, count=1):
    """The steps from a weight of 10."""
    optimizer = load_config(["configs/dqn.gin"], bindings).optimizer.build()
    state, found = optimizer.init(np.float32(10)), []
    for _ in range(count):
        step, state = optimizer.update(np.float32(gradient), state, np.float32(10))
        found.append(float(step))
    return pytest.approx(found, rel=1e-4, abs=1e-7)


@pytest.mark.parametrize("name", ["adam", "adamw", "radam", "rmsprop"])
def test_weight_decay_shrinks_by_the_rate_whatever_the_gradients_history(name):
    bindings = [f"Optimizer.name={name}", "Optimizer.weight_decay=0.01"]
    assert steps([*bindings, "Optimizer.learning_rate=0.5"], 0) == [-0.05]
    assert steps([*bindings, "Optimizer.learning_rate=@halving()"], 0, 2) == [-0.08, -0.04]


def test_only_adamw_decays_by_default():
    assert steps(["Optimizer.name='adamw'", "Optimizer.learning_rate=1"], 100) == [-1.001]
    assert steps(["Optimizer.name='adam'", "Optimizer.learning_rate=1"], 100) == [-1]


def test_the_cosine_rate_warms_up_and_falls():
    schedule = [f"cosine_rate.{b}" for b in ("peak_rate=0.8", "warmup_updates=2", "num_updates=3")]
    bindings = ["Optimizer.name='adam'", "Optimizer.learning_rate=@cosine_rate", *schedule]
    assert steps(bindings, 100, 7) == [0, -0.4, -0.8, -0.6, -0.2, 0, 0]


@pytest.mark.parametrize("reference", ["@plain_sgd", "@plain_sgd()"])
def test_a_factory_takes_bindings_and_clipping(reference):
    config = load_config(
        ["configs/dqn.gin"],
        [f"Optimizer.factory={reference}", "plain_sgd.rate=0.25", "Optimizer.max_grad_norm=2"],
    )
    with config.activated():
        optimizer = config.optimizer.build()
        unread = check_reads(config, atari_environment("Pong")).unread
    assert optimizer.update(np.float32(7), optimizer.init(np.float32(0)))[0] == -0.5
    assert unread["Optimizer.learning_rate"] == "Optimizer.factory builds the optimiser"


def test_any_optimisers_state_resumes_exactly(tiny_run, tmp_path):
    options = (*BRIEF, "Optimizer.factory=@exotic")
    train_offline(tmp_path / "parts", tiny_run, *options, "Runner.num_iterations=1")
    assert_same_weights(*(train_offline(tmp_path / name, tiny_run, *options) for name in ("parts", "whole")))


def test_an_optimisers_state_begins_from_the_weights_that_the_run_begins_from(tiny_run, tmp_path):
    options = ("Optimizer.factory=@schedule_free", "DQNNetwork.hidden_sizes=(4,)", "Runner.num_iterations=1")
    train_offline(tmp_path, tiny_run, *BRIEF, *options, f"--init_checkpoint_dir={tiny_run}")
    for name, weights in last_weights(tiny_run).items():
        np.testing.assert_allclose(last_weights(tmp_path)[name], weights, atol=1e-4)


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Optimizer.factory=@halving", r"halving, in .*test_optimizer.py, line \d+\) must return an optax"),
        ("Optimizer.factory=@needs_a_rate", "needs_a_rate.* each needs a default"),
        ("Optimizer.factory=@wants_the_loss", "wants_the_loss.* gets only the gradient"),
        ("Optimizer.learning_rate=@halving", "halving.* bind it with brackets"),
    ],
)
def test_mistakes_point_at_the_function(tiny_run, binding, message):
    with pytest.raises(UserError, match=message):
        train_offline("", tiny_run, binding, "--dry_run")
