import dataclasses

import jax
import numpy as np
import pytest
from helpers import SMALL_ATARI, digests, last_weights, manifest, metrics, train, train_offline

from batch_rl import UserError, atari_environment, custom_environment
from batch_rl.agents.compute import Compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config
from batch_rl.sampling.plan import Transitions

VECTORS = custom_environment("toy", (3,), 2, observation_dtype=np.float32)


def make_learner(*bindings, spec=VECTORS, path="xla", config="dqn_adam.gin", **changes):
    config = load_config([f"configs/{config}"], ["Agent.batch_size=3", *bindings])
    agent = dataclasses.replace(config.agent, **changes)
    learner = Learner(agent, config.optimizer, Policy(agent, spec, Compute(path)), seed=0)
    learner.initialise()
    return learner


def batches(count=1, spec=VECTORS):
    """In each: an ordinary step, a game over and a time-out."""
    shape = (3 * count, spec.stack_size + 1, *spec.observation_shape)
    frames = np.random.default_rng(0).uniform(0, 5, shape).astype(spec.observation_dtype)
    columns = (
        np.int32([0, 1, 0]),
        np.float32([1, 2, 3]),
        np.float32([0.5] * 3),
        np.bool_([0, 1, 0]),
        np.bool_([0, 0, 1]),
    )
    return Transitions(frames, *(np.tile(column, count) for column in columns))


@pytest.mark.parametrize(("bootstrap", "expected"), [(False, [0.5, 0, 0]), (True, [0.5, 0, 0.5])])
def test_time_outs_bootstrap_only_on_request(bootstrap, expected):
    learner = make_learner(f"Agent.bootstrap_on_timeout={bootstrap}", loss=lambda inputs: inputs.discount)
    assert learner.learn(batches(), [4])[0].tolist() == expected


@pytest.mark.parametrize("double_q", [False, True])
def test_double_q_lets_the_online_network_choose(double_q):
    def gap(inputs):
        return abs(inputs.next_chooser.q_values - inputs.next_online.q_values).sum(axis=1)

    learner = make_learner(f"Agent.double_q={double_q}", loss=gap)
    learner.state = learner.state._replace(target=jax.tree.map(lambda w: 2 * w, learner.state.target))
    assert (learner.learn(batches(), [4])[0].max() == 0) == double_q


def test_importance_weights_scale_each_examples_loss():
    learner = make_learner(loss=lambda inputs: inputs.reward)
    assert learner.learn(batches(), [4], np.float32([1, 0.5, 0]))[0].tolist() == [1, 2, 3]
    assert learner.take_metrics()["loss"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(("path", "period"), [("xla", 8), ("xla", 7), ("accelerator", 8)])
def test_the_target_syncs_at_the_first_update_after_its_period_even_inside_a_round(path, period):
    reference = make_learner()
    reference.learn(batches(2), [4, 8])
    learner = make_learner(f"Agent.target_update_period={period}", path=path)
    learner.learn(batches(3), [4, 8, 12])
    jax.tree.map(np.testing.assert_array_equal, learner.state.target, reference.state.online)
    assert not np.array_equal(*(jax.tree.leaves(w)[0] for w in (learner.state.target, learner.state.online)))


def test_dead_units_are_those_that_no_state_of_a_batch_switches_on():
    learner = make_learner("DQNNetwork.hidden_sizes=[4]")
    layers = learner.state.online["params"]
    # The states are positive, so the first unit is never on, and the second is on for each of them.
    first = {"kernel": np.float32([[-1, 1, 0, 0]] * 3), "bias": np.float32([0, 0, 1, 1])}
    learner.state = learner.state._replace(online=jax.device_put({"params": {**layers, "Dense_0": first}}))
    learner.learn(batches(), [4])
    assert learner.take_metrics()["dead_units"] == 0.25


def test_learning_overwrites_neither_the_first_weights_nor_the_target():
    learner = make_learner()
    first = learner.snapshot()
    learner.initialise(first)
    learner.learn(batches(), [4])
    jax.tree.map(np.testing.assert_array_equal, learner.state.target, first)
    assert not np.array_equal(*(jax.tree.leaves(weights)[0] for weights in (first, learner.weights)))


def test_a_long_gradient_is_scaled_down_before_radam_sees_it():
    """RAdam's first steps are plain momentum, so the first is the gradient times the rate."""
    bindings = ["Optimizer.name='radam'", "Optimizer.learning_rate=0.1", "Optimizer.max_grad_norm=10"]
    optimizer = load_config(["configs/dqn.gin"], bindings).optimizer.build()
    for gradient, step in np.float32([([30, 40], [-0.6, -0.8]), ([3, 4], [-0.3, -0.4])]):
        np.testing.assert_allclose(optimizer.update(gradient, optimizer.init(gradient))[0], step, rtol=1e-5)


def test_the_rate_halves_in_equal_times_until_it_is_the_last_one():
    """Under a constant gradient, each of Adam's steps is as long as the rate."""
    bindings = ["falling_rate.first_rate=0.8", "falling_rate.last_rate=0.2", "falling_rate.num_updates=2"]
    optimizer = load_config(["configs/expert.gin"], bindings).optimizer.build()
    gradient = np.float32(100)
    state = optimizer.init(gradient)
    for rate in (0.8, 0.4, 0.2, 0.2):
        step, state = optimizer.update(gradient, state)
        assert step == pytest.approx(-rate, rel=1e-4)


def test_a_non_finite_loss_stops_the_run_before_it_commits(tmp_path):
    with pytest.raises(UserError, match=r"loss became (nan|inf)"):
        train(tmp_path, *SMALL_ATARI, "Optimizer.learning_rate=1e18")
    assert manifest(tmp_path)["iterations"] == 0


def test_a_non_finite_weight_that_the_kernels_skip_stops_the_run(library):
    spec = atari_environment("Pong", screen_size=24)
    learner = make_learner(spec=spec, path="sparse")
    state = jax.tree.map(np.array, learner.state)
    state.online["params"]["NatureTorso_0"]["Dense_0"]["kernel"][100, 7] = np.inf
    learner.state = jax.device_put(state)
    batch = batches(spec=spec)
    (losses,) = learner.learn(batch._replace(frames=np.zeros_like(batch.frames)), [4])
    assert np.isfinite(losses).all()
    with pytest.raises(UserError, match="loss became nan"):
        learner.take_metrics()


def test_a_network_and_loss_that_do_not_fit_are_refused():
    with pytest.raises(UserError, match="belong together"):
        make_learner("Agent.loss=@quantile_loss").check()
    with pytest.raises(UserError, match="a loss per example"):
        make_learner(loss=lambda inputs: inputs.reward.mean()).check()


def assert_close_weights(folder, other, start):
    ours, theirs, before = map(last_weights, (folder, other, start))
    for name in ours:
        assert np.linalg.norm(ours[name] - theirs[name]) <= 0.02 * np.linalg.norm(theirs[name] - before[name])


@pytest.mark.parametrize("scheme", ["uniform", "prioritized"])
@pytest.mark.slow
def test_the_accelerator_path_learns_as_the_cpu_path_does_online(tmp_path, scheme):
    # Random actions, so that rounding cannot change the data.
    options = (
        "Runner.num_iterations=1",
        "Runner.training_steps=900",
        "Runner.evaluation_steps=20",
        "Runner.num_envs=8",
        "Agent.epsilon_train=1",
        f"Agent.replay_scheme={scheme}",
    )
    runs = [
        train(tmp_path / path, *options, f"Runner.compute_path={path}", config="cartpole.gin")
        for path in ("xla", "accelerator")
    ]
    start = train(tmp_path / "start", *options, "Agent.min_replay_history=9000", config="cartpole.gin")
    assert digests(runs[0]) == digests(runs[1])
    assert (
        metrics(runs[0])[0]["updates"]
        == metrics(runs[1])[0]["updates"]
        == (metrics(runs[0])[0]["steps"] - 500) // 2
    )
    assert_close_weights(*runs, start)


@pytest.mark.slow
def test_the_accelerator_path_learns_as_the_sparse_path_does_offline(atari_run, tmp_path):
    options = (
        "Runner.num_iterations=1",
        "Runner.training_steps=72",
        "Runner.evaluation_steps=0",
        "Agent.target_update_period=24",
    )
    runs = [
        train_offline(tmp_path / path, atari_run, *options, f"Runner.compute_path={path}")
        for path in ("auto", "accelerator")
    ]
    assert_close_weights(
        *runs, train_offline(tmp_path / "start", atari_run, *options, "Runner.training_steps=0")
    )


def test_the_accelerator_path_fetches_nothing_unasked_and_donates_its_state():
    learner = make_learner(path="accelerator")
    before = jax.tree.leaves(learner.state.online)[0]
    with jax.transfer_guard_device_to_host("disallow"):
        learner.learn(batches(4), [7988, 7992, 7996, 8000], np.ones(12, np.float32))
        learner._policy.preferences(learner.snapshot(), batches().frames[:, :1])
        assert learner.take_metrics()["loss"] > 0
    assert before.is_deleted()


def test_the_accelerator_path_lowers_for_cuda_with_no_cpu_kernel():
    spec = atari_environment("Pong")

    def lowered(path, platform):
        config = load_config(["configs/dqn_fast.gin"], ["Agent.batch_size=3"])
        policy = Policy(config.agent, spec, Compute(path))
        learner = Learner(config.agent, config.optimizer, policy, 0)
        state, batch = learner.state_shapes(), batches(4, spec)
        if path == "sparse":
            update = learner._prepare.trace(state, batch, None, None)
        else:
            packed = np.zeros((6, 12), np.uint32)
            update = learner._several.trace(state._replace(target=None), state.target, batch.frames, packed)
        act = policy._preferences.trace(state.online, batch.frames[:, :4], None, True, None)
        return [traced.lower(lowering_platforms=(platform,)).as_text() for traced in (update, act)]

    for text in lowered("accelerator", "cuda"):
        assert "convolution" in text and "batch_rl" not in text and "scatter" not in text
    assert all("custom_call @batch_rl" in text for text in lowered("sparse", "cpu"))
