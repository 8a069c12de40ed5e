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
from batch_rl.agents import LossInputs, NetworkOutput, losses
from batch_rl.agents.compute import choose_compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config
from batch_rl.dataset.reader import step_index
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
        last = np.cumsum(index.selection.steps)[update % 3] - 1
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
        inputs = LossInputs(now, after, after, after, action, reward, 0.9 * (1 - terminal), None)
        return (losses.quantile_loss if kind == "quantile" else losses.categorical_loss)(inputs)

    np.testing.assert_allclose(ours(online), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda h: ours(h).mean())(online), online - stepped, atol=1e-6)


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
