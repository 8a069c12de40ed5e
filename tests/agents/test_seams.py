"""What a user's network and loss are given, what that costs, and what they are told about their mistakes."""

import dataclasses
import json
import re

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BRIEF,
    TINY,
    assert_same_weights,
    digests,
    last_weights,
    metrics,
    train,
    train_offline,
    train_tiny,
)

from batch_rl import UserError, custom_environment
from batch_rl.agents import ImpalaTorso, Network, dqn_loss, random_shift
from batch_rl.agents.compute import Compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config
from batch_rl.sampling.plan import Transitions
from batch_rl.storage.metrics_file import is_run_metric

FRAMES = custom_environment("toy", (12, 12), 3, stack_size=2)
BATCH = Transitions(
    np.random.default_rng(0).integers(256, size=(4, 3, 12, 12), dtype=np.uint8),
    np.int32([0, 1, 2, 0]),
    np.ones(4, np.float32),
    np.full(4, 0.5, np.float32),
    *np.zeros((2, 4), bool),
)


def learner_of(*bindings, path="xla", **parts):
    config = load_config(["configs/dqn_adam.gin"], ["Agent.batch_size=4", *bindings])
    agent = dataclasses.replace(config.agent, **parts)
    return Learner(agent, config.optimizer, Policy(agent, FRAMES, Compute(path)), seed=0)


def logged(function, *bindings, updates=1, **parts):
    """The means of what `function` makes of the loss's inputs, for each update. The target's weights are doubled."""
    learner = learner_of(*bindings, loss=lambda inputs: (0 * dqn_loss(inputs), function(inputs)), **parts)
    learner.initialise()
    learner.state = learner.state._replace(target=jax.tree.map(lambda w: 2 * w, learner.state.target))
    found = []
    for update in range(updates):
        learner.learn(BATCH, [4 + 4 * update])
        found.append(learner.take_metrics())
    return found


def apart(one, other):
    return jnp.abs(one.q_values - other.q_values)


class Spy(nn.Module):
    """Its three values are a draw from each stream, and `training`."""

    num_actions: int

    @nn.compact
    def __call__(self, states, training):
        draws = [jax.random.uniform(self.make_rng(name)) for name in ("dropout", "noise")]
        return jnp.tile(jnp.array([*draws, training]), (len(states), 1)) + 0 * self.param(
            "w", nn.initializers.zeros, ()
        )


def test_a_loss_sees_the_states_and_can_apply_either_network():
    def checks(i):
        return {
            "state": i.state == np.moveaxis(BATCH.frames[:, :2], 1, -1),
            "next_state": i.next_state == np.moveaxis(BATCH.frames[:, 1:], 1, -1),
            "online": apart(i.apply(i.state), i.online) + apart(i.apply(i.next_state), i.next_online),
            "target": apart(i.apply_target(i.state), i.target)
            + apart(i.apply_target(i.next_state), i.next_target),
            "between": apart(i.online, i.target),
            "features": i.online.features.shape[1],
        }

    (found,) = logged(jax.jit(checks))  # The inputs are a pytree.
    assert [found[name] for name in ("state", "next_state", "features")] == [1, 1, 512]
    assert max(found["online"], found["target"]) < 1e-5 < 0.01 < found["between"]


@pytest.mark.parametrize(
    ("term", "passes", "learns"),
    [
        (lambda i: 0 * i.reward, 2, False),
        (lambda i: i.target.q_values[:, 0], 3, False),
        (lambda i: i.apply_target(i.state // 2).q_values[:, 0], 3, False),
        (lambda i: i.next_online.q_values[:, 0], 3, False),
        (lambda i: i.apply(i.next_state).q_values[:, 0], 4, True),  # One pass is the fused step's own.
    ],
)
def test_a_loss_pays_only_for_what_it_uses_and_keeps_the_fused_step(library, term, passes, learns):
    learner = learner_of(path="sparse", loss=lambda inputs: 0 * dqn_loss(inputs) + term(inputs))
    assert learner.check() == []
    learner.initialise()
    before = learner.snapshot()
    text = learner._prepare.lower(learner.state, BATCH, None, None).as_text()
    assert text.count("@batch_rl_forward(") == passes
    learner.learn(BATCH, [4])
    assert jax.tree.all(jax.tree.map(np.array_equal, before, learner.weights)) != learns


def test_each_update_pass_and_stream_has_draws_of_its_own():
    def draws(i):
        passes = {
            "state": i.online,
            "next": i.next_target,
            "first": i.apply(i.state),
            "second": i.apply(i.state),
        }
        return {f"{name}{k}": out.q_values[0, k] for name, out in passes.items() for k in range(3)}

    updates = logged(draws, network=Spy, updates=2)
    assert len({value for found in updates for name, value in found.items() if name[-1] in "01"}) == 16
    assert {value for name, value in updates[0].items() if name[-1] == "2"} == {1}


def test_acting_draws_from_its_seed_and_says_whether_it_trains():
    policy = Policy(
        dataclasses.replace(load_config(["configs/dqn.gin"]).agent, network=Spy), FRAMES, Compute("xla")
    )
    weights = policy.model.init(jax.random.PRNGKey(0))
    first, again, other = (
        policy.preferences(weights, BATCH.frames[:1, :2], seed=seed, training=training)[0]
        for seed, training in ((2**50, True), (2**50, False), (2**51, False))
    )
    assert first[0] == again[0] != other[0] and [first[2], again[2]] == [1, 0]
    assert not learner_of()._policy.is_random


@gin.configurable
class Dropping(nn.Module):
    rate: float = 0.5

    @nn.compact
    def __call__(self, states, training):
        return nn.Dropout(self.rate, deterministic=not training)(nn.Dense(8)(states[..., 0]))


@gin.configurable
def jitter(states, key):
    return states + 0.1 * jax.random.normal(key, states.shape)


def test_a_run_with_dropout_and_augmentation_resumes_exactly(tmp_path):
    options = ("Agent.torso=@Dropping", "Agent.augment=@jitter", "Runner.evaluation_steps=10")
    options += ("Runner.num_iterations=3", "Runner.num_eval_envs=2")
    options += ("DQNNetwork.hidden_sizes=(128,128)",)  # The default, since the torso replaces that MLP.
    whole = train_tiny(tmp_path / "whole", *options)
    begun = digests(train_tiny(tmp_path / "parts", *options, "Runner.num_iterations=2"))
    parts = train_tiny(tmp_path / "parts", *options)
    assert digests(parts) == digests(whole)
    assert_same_weights(parts, whole)
    assert [m["eval_return"] for m in metrics(parts)] == [m["eval_return"] for m in metrics(whole)]
    without = ("Dropping.rate=0.0", "Runner.num_iterations=2", "Runner.evaluation_steps=0")
    assert digests(train_tiny(tmp_path / "other", *options, *without)) != begun


@gin.configurable
class Normalising(nn.Module):
    frozen: bool = True

    @nn.compact
    def __call__(self, states, training=False):
        return nn.BatchNorm(use_running_average=self.frozen or not training)(states[..., 0])


def test_statistics_stay_fixed_under_weight_decay_and_may_not_follow_training(tiny_run, tmp_path, capsys):
    with pytest.raises(UserError, match=r"cannot update batch statistics.* use_running_average=True"):
        train_offline(tmp_path, tiny_run, *BRIEF, "Agent.torso=@Normalising", "Normalising.frozen=False")
    train_offline(tmp_path, tiny_run, *BRIEF, "Agent.torso=@Normalising", "Optimizer.weight_decay=10")
    assert "Its batch_stats keep their first values" in capsys.readouterr().out
    weights = last_weights(tmp_path)
    norm = {name.split("/")[-1]: values.tolist() for name, values in weights.items() if "BatchNorm" in name}
    assert (norm["mean"], norm["var"]) == ([0] * 4, [1] * 4) and norm["scale"] != [1] * 4


def test_states_and_next_states_are_augmented_apart():
    def noise(states, key):
        return jax.random.randint(key, states.shape, 0, 256).astype(jnp.uint8)

    def checks(i):
        return {
            "same": i.state == i.next_state,
            "seen": apart(i.apply(i.state), i.online),
            "first": i.state[0],
        }

    first, second = logged(checks, augment=noise, updates=2)
    assert first["same"] < 0.05 and first["seen"] < 1e-5 and first["first"] != second["first"]


@pytest.mark.parametrize("path", ["xla", "sparse"])
def test_pixels_that_became_floats_meet_the_same_network(library, path):
    def checks(i):
        slope = jax.grad(lambda states: i.apply(states).q_values.sum())(i.state)
        return {"gap": apart(i.apply(i.state.astype(jnp.uint8)), i.online), "slope": jnp.abs(slope)}

    (found,) = logged(checks, augment=lambda states, key: 1.0 * states, path=path)
    assert found["gap"] < 1e-5 and found["slope"] > 0


def test_a_head_may_take_training_and_return_plain_values():
    class Telling(Network):
        def head(self, features, training):
            return jnp.full((len(features), self.num_actions), 1.0 + training)

    policy = learner_of(network=Telling)._policy
    weights, states = policy.model.init(jax.random.PRNGKey(0)), BATCH.frames[:1, :2]
    assert [policy.preferences(weights, states, training=flag)[0, 0] for flag in (False, True)] == [1, 2]


def test_a_random_shift_moves_a_states_frames_together_and_repeats_the_edge():
    frame = np.arange(1, 10, dtype=np.uint8).reshape(3, 3)
    states = np.tile(np.stack([frame, frame + 10], -1), (200, 1, 1, 1))
    shifted = np.asarray(random_shift(states, jax.random.key(0), max_shift=1))
    assert shifted.dtype == np.uint8 and (shifted[..., 1] == shifted[..., 0] + 10).all()
    found = {tuple(state.ravel()) for state in shifted[..., 0]}
    assert len(found) == 9 and {(1, 1, 2, 1, 1, 2, 4, 4, 5), (2, 3, 3, 5, 6, 6, 8, 9, 9)} < found


def test_the_impala_torso_has_a_width():
    shapes = jax.eval_shape(ImpalaTorso(width=2).init, jax.random.key(0), np.zeros((1, 84, 84, 4), np.uint8))
    assert shapes["params"]["Dense_0"]["kernel"].shape == (11 * 11 * 64, 512)


def test_a_run_that_cannot_take_the_fused_step_says_why_and_what_it_costs(library, capsys):
    def estimate(reason, *options, config="dqn_adam.gin"):
        train("", "--dry_run", *options, config=config)
        return float(re.search(rf"{reason}.* an estimated ([\d.]+) times", capsys.readouterr().out)[1])

    clipped = estimate("no clipping", "Optimizer.max_grad_norm=10")
    impala = estimate("does not apply NatureTorso", "Agent.torso=@ImpalaTorso")
    assert 1 < clipped < min(impala, estimate("only its convolutions", config="iqn.gin"))


@gin.configurable
def talkative_loss(inputs):
    return dqn_loss(inputs), {"half": 0.5, "steps": jnp.array(7.0), "never": jnp.nan, "loss": -1.0}


def test_a_losss_metrics_reach_every_log_and_displace_none(tiny_run, tmp_path):
    train_offline(tmp_path, tiny_run, *BRIEF, "Agent.loss=@talkative_loss", "Runner.evaluation_steps=1")
    line = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0], parse_constant=pytest.fail)
    assert [line[name] for name in ("half", "own_steps", "steps", "never")] == [0.5, 7, 24, None]
    (events,) = tmp_path.glob("events.*")
    assert (
        events.read_bytes().count(b"half\x15" + np.float32(0.5).tobytes()) == 2
    )  # A scalar's tag, and its value.
    learners = {
        "loss",
        "td_error",
        "mean_value",
        "advantage",
        "dead_units",
        "half",
        "own_steps",
        "never",
        "own_loss",
    }
    assert {name for name in {*line, *metrics(tiny_run)[-1]} if not is_run_metric(name)} == learners


@gin.configurable
def faulty_loss(inputs, fault="", weight=1.0):
    losses = dqn_loss(inputs)
    if fault == "broadcast":
        return losses + inputs.online.q_values[:3]  # The line at fault.
    if fault == "value":
        return losses + (spread := jnp.log(-1 - losses)), {"spread": spread}
    if fault == "gradient":
        return losses + jnp.sqrt(0 * losses)
    if fault == "branch" and losses.sum() > 0:
        return losses
    if fault == "loop":
        return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, losses)
    if fault == "heads":
        return inputs.online.heads.mean(axis=(1, 2))
    return {"mean": losses.mean(), "column": losses[:, None], "metrics": (losses, [losses])}.get(fault)


@gin.configurable
class Faulty(nn.Module):
    @nn.compact
    def __call__(self, states):
        return states.reshape(7, 7)


@gin.configurable
class Headless(Network):
    pass


@gin.configurable
class Pair(nn.Module):
    def __call__(self, states):
        return states, states


HERE = r"faulty_loss, in \S+test_seams.py, line \d+\)"


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("faulty_loss.fault='mean'", HERE + r" must return a loss per example, \(4,\), not \(\). Leave out"),
        ("faulty_loss.fault='column'", HERE + r".* not \(4, 1\)"),
        ("faulty_loss.fault='nothing'", HERE + ".* not NoneType"),
        ("faulty_loss.fault='metrics'", HERE + " must be a dict"),
        (
            "faulty_loss.fault='broadcast'",
            r"test_seams.py, line \d+, in faulty_loss: .*The line at fault.`\n\w+Error",
        ),
        ("faulty_loss.fault='heads'", r"test_seams.py, line \d+.* gives only q_values, features"),
        (
            "faulty_loss.fault='value'",
            "became nan.* the cause is in Agent.loss .*" + HERE + ".* behind its spread",
        ),
        ("faulty_loss.fault='gradient'", "became nan.* gradient of Agent.loss .*" + HERE),
        ("faulty_loss.wieght=2", HERE + " has no parameter 'wieght'. Did you mean weight"),
        ("faulty_loss.fault='branch'", r"^Agent.loss failed at .*\nTracerBoolConversionError"),
        ("faulty_loss.fault='loop'", "cannot take the gradient .*" + HERE + ".*while_loop"),
        ("Agent.network=@Headless", r"Headless, in \S+test_seams.py.* must define head"),
        ("Agent.torso=@Pair", r"Pair, in \S+test_seams.py.* must return one array"),
        ("fualty_loss.weight=2", "Did you mean faulty_loss"),
        ("Agent.loss=@fualty_loss", "Did you mean faulty_loss"),
        ("Agent.loss=@jitter", r"jitter, in \S+test_seams.py.* must take a LossInputs"),
        ("Agent.torso=@Faulty", r"The network failed at \S+test_seams.py, line \d+, in __call__"),
        ("Agent.augment=@talkative_loss", "talkative_loss, in .* must take states and a key"),
        ("Agent.augment=@random_shift", "random_shift needs frames"),
    ],
)
def test_a_mistake_points_at_the_users_code(tmp_path, binding, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *TINY, "Agent.loss=@faulty_loss", binding, config="cartpole.gin")
    assert not list(tmp_path.glob("checkpoints/*"))
