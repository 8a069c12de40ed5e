"""Everything that is checked against the real dopamine-rl. One file, so that one process loads TensorFlow."""

import dataclasses

import gin
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import cli, manifest

import batch_rl
from batch_rl.agents import ImpalaTorso, LossInputs, NetworkOutput, losses
from batch_rl.agents.compute import choose_compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config
from batch_rl.dataset.reader import selection_of, step_index
from batch_rl.envs.emulator import Emulator
from batch_rl.frames.stacks import stack_ends

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("dopamine"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(
    ("game", "steps"), [("Breakout", 700), ("Seaquest", 700), ("Carnival", 300), ("Assault", 900)]
)
def test_preprocessing_is_bit_for_bit_dopamines(game, steps):
    from dopamine.discrete_domains import atari_lib

    gin.clear_config()
    theirs = atari_lib.create_atari_environment(game, sticky_actions=False)
    spec = batch_rl.atari_environment(game, sticky_actions=False)
    ours = Emulator(spec)
    assert spec.num_actions == theirs.action_space.n
    ended, episodes = True, 0
    for action in np.random.default_rng(0).integers(spec.num_actions, size=steps).tolist():
        if ended:
            episodes += 1
            np.testing.assert_array_equal(ours.reset(0)[0], theirs.reset()[..., 0])
        frame, reward, ended, _ = ours.step(action, 0)
        expected_frame, expected_reward, expected_end, _ = theirs.step(action)
        np.testing.assert_array_equal(frame, expected_frame[..., 0])
        assert (reward, ended) == (expected_reward, expected_end)
    assert episodes > 1 or game == "Carnival"


def test_dopamines_buffer_loads_a_shard_and_gives_our_transitions(full_size_run):
    from dopamine.tf.replay_memory.circular_replay_buffer import OutOfGraphReplayBuffer

    rows = manifest(full_size_run)["shards"][1]["rows"]
    buffer = OutOfGraphReplayBuffer((84, 84), 4, replay_capacity=rows + 10, batch_size=1)
    buffer.load(str(full_size_run / "replay_logs"), 1)
    data = batch_rl.open_dataset(full_size_run).subset("shards:1")
    accepted = [row for row in range(rows) if buffer.is_valid_transition(row)]
    assert len(accepted) == data.num_steps - 1  # All but the shard's last row, and no padding.
    ours = step_index(data).gather(np.arange(len(accepted)), 1, 0.99).result()
    assert ours.terminal.any() and ours.truncated.any()
    state, action, reward, next_state, _, _, terminal, _ = buffer.sample_transition_batch(
        len(accepted), accepted
    )
    np.testing.assert_array_equal(state, stack_ends(ours.frames, 4)[0])
    np.testing.assert_array_equal(action, ours.action)
    np.testing.assert_array_equal(reward, ours.reward)
    np.testing.assert_array_equal(terminal, ours.terminal | ours.truncated)
    np.testing.assert_array_equal(next_state[terminal == 0], stack_ends(ours.frames, 4)[1][terminal == 0])


def test_dopamines_buffer_loads_an_export(full_size_run, tmp_path):
    from dopamine.tf.replay_memory.circular_replay_buffer import OutOfGraphReplayBuffer

    cli("export", full_size_run, tmp_path / "out", "--format=dqn_replay", "--shard_rows=1000")
    first = batch_rl.open_dataset(full_size_run).episodes[0]
    buffer = OutOfGraphReplayBuffer((84, 84), 4, replay_capacity=1000, batch_size=32)
    buffer.load(str(tmp_path / "out/replay_logs"), 0)
    state, action, *_ = buffer.sample_transition_batch(1, [13])
    np.testing.assert_array_equal(np.moveaxis(state[0], -1, 0), first.observations[7:11])
    assert action[0] == first.actions[10]
    buffer.load(str(tmp_path / "out/replay_logs"), 1)
    assert buffer.sample_transition_batch()[-1].max() < buffer.add_count < 1000


def dopamine_layout(weights):
    layers = weights["params"]
    return jax.tree.map(np.array, {"params": {**layers["NatureTorso_0"], "Dense_1": layers["Dense_0"]}})


@pytest.mark.parametrize("path", ["auto", "xla"])
@pytest.mark.parametrize(
    ("config_name", "loss_type", "optimizer"),
    [
        ("dqn_adam.gin", "mse", optax.adam(6.25e-5, eps=1.5e-4)),
        ("dqn.gin", "huber", optax.rmsprop(2.5e-4, decay=0.95, eps=1e-5, initial_scale=1.0, centered=True)),
    ],
)
def test_ten_updates_match_dopamines(full_size_run, path, config_name, loss_type, optimizer):
    from dopamine.jax import networks
    from dopamine.jax.agents.dqn import dqn_agent

    config = load_config([f"configs/{config_name}"])
    data = batch_rl.open_dataset(full_size_run)
    learner = Learner(
        config.agent, config.optimizer, Policy(config.agent, data.environment, choose_compute(path)), 0
    )
    learner.initialise()
    start = online = dopamine_layout(learner.state.online)
    network, state = networks.NatureDQNNetwork(num_actions=4), optimizer.init(online)
    rng = np.random.default_rng(0)
    for update in range(1, 11):
        index = step_index(data)
        last = np.cumsum(selection_of(data).steps)[update % 3] - 1
        batch = index.gather(np.append(index.draw(rng, 31), last), 1, 0.99).result()
        batch = batch._replace(reward=rng.integers(-1, 2, 32).astype(np.float32))
        states, next_states = stack_ends(batch.frames, 4)
        ends = batch.terminal | batch.truncated
        state, online, loss = dqn_agent.train(
            network, online, start, optimizer, state, states, batch.action, next_states, batch.reward, ends,
            0.99, loss_type,
        )  # fmt: skip
        learner.learn(batch, [4 * update])
        assert learner.take_metrics()["loss"] == pytest.approx(float(loss), rel=1e-4)
    for ours, theirs, before in zip(
        *map(jax.tree.leaves, (dopamine_layout(learner.state.online), online, start)), strict=True
    ):
        # Against the distance moved: the weights themselves would match even if nothing had been learned.
        assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs - before)


@dataclasses.dataclass(frozen=True)
class Table:
    """A Dopamine network whose parameters are its outputs, so that its losses can be compared with ours."""

    def apply(self, params, state, support=None):
        from dopamine.discrete_domains.atari_lib import RainbowNetworkType

        logits = params[state]
        probabilities = jax.nn.softmax(logits)
        values = logits.mean(axis=-1) if support is None else probabilities @ support
        return RainbowNetworkType(q_values=values, logits=logits, probabilities=probabilities)


@pytest.mark.parametrize("kind", ["quantile", "c51"])
def test_distributional_losses_and_gradients_match_dopamines(kind):
    from dopamine.jax.agents.quantile import quantile_agent
    from dopamine.jax.agents.rainbow import rainbow_agent

    rng = np.random.default_rng(1)
    online, target = jnp.array(2 * rng.normal(size=(2, 6, 3, 11)), jnp.float32)
    rows, action = np.arange(6), rng.integers(3, size=6)
    reward, terminal = np.array([0, 1, -1, 0.3, 9, -9], np.float32), np.array([0, 0, 1, 0, 0, 1])
    support = None if kind == "quantile" else jnp.linspace(-5, 5, 11)
    sgd = optax.sgd(1.0)
    common = (Table(), online, target, sgd, sgd.init(online), rows, action, rows, reward, terminal)
    if kind == "quantile":
        _, stepped, expected, _ = quantile_agent.train(*common, 1.0, 11, 0.9)
    else:
        _, stepped, expected, _ = rainbow_agent.train(*common, np.ones(6), support, 0.9)

    def ours(heads):
        now, after = (
            NetworkOutput(Table().apply(h, rows, support).q_values, h, extras=support)
            for h in (heads, target)
        )
        inputs = LossInputs(now, after, after, after, action, reward, 0.9 * (1 - terminal), *[None] * 6)
        return (losses.quantile_loss if kind == "quantile" else losses.categorical_loss)(inputs)

    np.testing.assert_allclose(ours(online), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda h: ours(h).mean())(online), online - stepped, atol=1e-6)


@pytest.fixture
def fixed_draws(monkeypatch):
    """Both sides draw the same numbers, however they split their keys and in whatever shape they ask."""
    uniform = jax.random.uniform

    def levels(key, shape, **bounds):
        if bounds:  # For a layer's first weights.
            return uniform(key, shape, **bounds)
        count = shape[0] if shape[1] == 1 else shape[1]
        draws = np.random.default_rng(count).random(count, np.float32)
        return jnp.broadcast_to(draws[:, None] if shape[1] == 1 else draws, shape)

    def noise(key, shape):
        return np.random.default_rng(max(shape)).standard_normal(shape, np.float32)

    return lambda: [
        monkeypatch.setattr(jax.random, *pair) for pair in (("uniform", levels), ("normal", noise))
    ]


METHODS = {
    "iqn": ["IQNNetwork.num_levels=8", "IQNNetwork.num_target_levels=6", "IQNNetwork.num_acting_levels=4"],
    "iqn double": [
        *(f"IQNNetwork.num_{k}levels=5" for k in ("", "target_", "acting_")),
        "Agent.double_q=True",
        "iqn_loss.kappa=0.1",
    ],
    "rainbow": [],
    "full_rainbow": [],
    "full_rainbow plain": [
        "FullRainbowNetwork.noisy=False",
        "FullRainbowNetwork.dueling=False",
        "Agent.double_q=False",
    ],
}


def as_dopamine(weights):
    """Its networks have no torso, so the dense layers are numbered on from the torso's."""
    layers = dict(weights["params"])
    torso = layers.pop("NatureTorso_0")
    renamed = {
        name.replace("NoisyDense", "NoisyNetwork")[:-1] + str(int(name[-1]) + ("Dense_0" in torso)): layer
        for name, layer in layers.items()
    }
    return {"params": {**torso, **renamed}}


@pytest.mark.parametrize("case", METHODS)
def test_the_methods_losses_and_gradients_match_dopamines(atari_run, fixed_draws, case):
    from dopamine.jax import networks
    from dopamine.jax.agents.full_rainbow import full_rainbow_agent
    from dopamine.jax.agents.implicit_quantile import implicit_quantile_agent
    from dopamine.jax.agents.rainbow import rainbow_agent

    gin.clear_config()
    name, rng, sgd = case.split()[0], np.random.default_rng(0), optax.sgd(1.0)
    config, data = (
        load_config([f"configs/{name}.gin"], [*METHODS[case], "Agent.batch_size=6"]),
        batch_rl.open_dataset(atari_run),
    )
    agent = config.agent
    optimizer = dataclasses.replace(config.optimizer, factory=lambda: sgd)
    learner = Learner(agent, optimizer, Policy(agent, data.environment, choose_compute("auto")), 0)
    learner.initialise()
    online, target = (
        jax.tree.map(lambda w: np.asarray(w) + rng.normal(0, 0.02, w.shape).astype("f4"), learner.weights)
        for _ in range(2)
    )
    learner.state = learner.state._replace(online=jax.tree.map(jnp.array, online), target=target)
    batch = step_index(data).gather(np.arange(6) * 9, 3, 0.99).result()
    batch = batch._replace(reward=np.float32([0, 1, -1, 2, 0.5, 0]), terminal=np.arange(6) == 2)
    states, next_states = stack_ends(batch.frames, 4)
    importance = np.ones(6, "f4") if name == "iqn" else rng.random(6, "f4")
    online, target = as_dopamine(online), as_dopamine(target)
    common = (
        online,
        target,
        sgd,
        sgd.init(online),
        states,
        batch.action,
        next_states,
        batch.reward,
        batch.terminal,
    )
    support, key, gamma = jnp.linspace(-10, 10, 51), jax.random.PRNGKey(0), 0.99**3
    fixed_draws()
    if name == "iqn":
        counts = [agent.network.keywords[f"num_{kind}levels"] for kind in ("", "target_", "acting_")]
        _, _, stepped, loss = implicit_quantile_agent.train(
            networks.ImplicitQuantileNetwork(4, 64),
            *common,
            *counts,
            gamma,
            agent.double_q,
            agent.loss.keywords["kappa"],
            key,
        )
    elif name == "rainbow":
        _, stepped, _, loss = rainbow_agent.train(
            networks.RainbowNetwork(4, 51), *common, importance, support, gamma
        )
    else:
        network = networks.FullRainbowNetwork(4, 51, noisy=case == name, dueling=case == name)
        _, stepped, _, loss, _ = full_rainbow_agent.train(
            network, *common, importance, support, gamma, agent.double_q, True, False, key
        )
    learner.learn(batch, [4], importance)
    assert learner.take_metrics()["loss"] == pytest.approx(float(loss), rel=1e-4)
    ours = as_dopamine(learner.weights)
    assert jax.tree.structure(ours) == jax.tree.structure(stepped)
    for mine, theirs, before in zip(*map(jax.tree.leaves, (ours, stepped, online)), strict=True):
        assert np.linalg.norm(mine - theirs) < 0.002 * np.linalg.norm(theirs - before)


def test_the_impala_torso_is_dopamines_encoder():
    from dopamine.jax import networks

    gin.clear_config()
    states = np.random.default_rng(0).integers(256, size=(2, 21, 18, 4), dtype=np.uint8)
    encoder = networks.ImpalaEncoder(nn_scale=2)
    weights = jax.jit(encoder.init)(jax.random.PRNGKey(0), states[0] / 255)
    layers = [stack[name] for _, stack in sorted(weights["params"].items()) for name in sorted(stack)]
    ours = {"params": {f"Conv_{number}": layer for number, layer in enumerate(layers)}}
    expected = jax.jit(jax.vmap(lambda state: encoder.apply(weights, state / 255).ravel()))(states)
    found = jax.jit(ImpalaTorso(width=2, hidden_size=0).apply)(ours, states)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def stock_agent(num_actions, **options):
    from dopamine.jax.agents.dqn import dqn_agent

    gin.clear_config()
    gin.parse_config(["ReplayBuffer.max_capacity = 1000", "ReplayBuffer.batch_size = 8"])
    return dqn_agent.JaxDQNAgent(num_actions, seed=0, **options)


def test_a_stock_agent_logs_its_training_episodes(dopamine, tmp_path):
    from dopamine.discrete_domains import atari_lib, run_experiment

    agent = stock_agent(4, min_replay_history=280)
    runner = run_experiment.Runner(
        str(tmp_path / "dopamine"),
        lambda *_, **__: agent,
        lambda: atari_lib.create_atari_environment("Breakout", sticky_actions=False),
        num_iterations=1,
        training_steps=300,
        evaluation_steps=10,
        max_steps_per_episode=160,
    )
    with dopamine.log_experience(runner, tmp_path / "data"):
        runner.run_experiment()
    data = batch_rl.open_dataset(tmp_path / "data")
    assert data.num_steps == agent.training_steps
    assert (data.environment.game, data.environment.sticky_probability) == ("Breakout", 0)
    assert cli("verify", tmp_path / "data") == 0
    emulator = Emulator(data.environment)
    for episode in data.episodes:
        frames = [emulator.reset(0)[0]]
        for action in episode.actions:
            frame, _, _, truncated = emulator.step(action, 0)
            frames.append(frame)
        np.testing.assert_array_equal(episode.observations, frames)
        assert episode.truncated == truncated


def test_a_stock_agent_trains_from_a_dataset(dopamine, full_size_run):
    data = batch_rl.open_dataset(full_size_run)
    agent = stock_agent(4)
    before = agent.online_params["params"]["Dense_1"]["kernel"]
    dopamine.train_offline(agent, data, updates=3, seed=5)
    assert agent.optimizer_state[0].count == 3
    assert not np.array_equal(before, agent.online_params["params"]["Dense_1"]["kernel"])
    batches = data.batches(8, seed=5)
    np.testing.assert_array_equal(agent.replay_elements["state"], [next(batches) for _ in range(3)][-1].state)
    with pytest.raises(batch_rl.UserError, match="6 actions"):
        dopamine.train_offline(stock_agent(6), data, updates=1)
