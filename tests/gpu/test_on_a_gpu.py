"""What only a GPU can show. These run only when they are named: `pytest tests/gpu`."""

import os
import sys

import jax
import numpy as np
import pytest
from helpers import (
    as_flags,
    assert_same_weights,
    cli,
    digests,
    manifest,
    metrics,
    run,
    train,
    train_command,
    train_flags,
)

import batch_rl
from batch_rl.agents.compute import Compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config
from batch_rl.sampling.plan import Transitions
from batch_rl.system.gpus import jax_environment

# The others only change the length of a run, its game or its data.
AGENTS = [
    *("dqn", "dqn_fast", "c51", "quantile", "rem", "iqn", "munchausen", "rainbow", "full_rainbow", "expert", "pqn"),
    *(f"offline/{name}" for name in ("bc", "bcq", "c51", "cql", "dr3", "multi_head_dqn")),
]  # fmt: skip
EVERY_RUN = (
    "--seed=1",
    "Runner.compute_path='accelerator'",
    "Runner.evaluation_steps=0",
    "Runner.policy_period=1",
)
# The replay wraps and the target syncs.
ONLINE = (
    "--game=Breakout",
    "Runner.training_steps=600",
    "Runner.max_steps_per_episode=90",
    "Runner.num_workers=0",
)
REPLAY = (
    "Agent.min_replay_history=300",
    "Agent.epsilon_decay_period=100",
    "Agent.replay_capacity=900",
    "Agent.target_update_period=128",
)


def train_afresh(folder, agent, data, *arguments):
    """Trains in a new process, which compiles everything for itself."""
    if agent.startswith("offline/"):
        command, own = "train-offline", (f"--replay_dir={data}", "Runner.training_steps=256", REPLAY[-1])
    else:
        command, own = "train", (*ONLINE, *(("Runner.num_envs=16",) if agent == "pqn" else REPLAY))
    flags = train_flags(folder, *EVERY_RUN, *own, *arguments, config=f"{agent}.gin")
    environment = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    result = run([sys.executable, "-m", "batch_rl", command, *flags], env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="session", autouse=True)
def gpu():
    with jax_environment():  # Otherwise this process would take most of the memory that the runs need.
        assert jax.default_backend() == "gpu", "These tests need a GPU, and JAX's CUDA plugin."


@pytest.mark.parametrize("agent", AGENTS)
def test_the_loss_and_gradient_are_those_of_the_cpu(agent, full_size_run):
    config = load_config([f"configs/{agent}.gin"], [], offline=agent.startswith("offline/"))
    data, rng, size = batch_rl.open_dataset(full_size_run), np.random.default_rng(0), 32
    frames = data.episodes[0].observations[np.arange(size)[:, None] + np.arange(5)]
    actions, rewards = rng.integers(4, size=size, dtype=np.int32), rng.random(size, np.float32)
    batch = Transitions(frames, actions, rewards, np.full(size, 0.99, "f4"), *rng.random((2, size)) < 0.2)
    with config.activated():
        policy = Policy(config.agent, data.environment, Compute("accelerator"))
        learner = Learner(config.agent, config.optimizer, policy, 0)
        learner.initialise()
        # Fresh biases are zero, which leaves every black patch exactly on ReLU's kink.
        state = jax.device_get(learner.state)
        online = jax.tree.map(lambda x: x + rng.normal(0, 0.003, x.shape).astype(x.dtype), state.online)
        results = []
        for device in (jax.devices()[0], jax.devices("cpu")[0]):
            learner.state = jax.device_put(state._replace(online=online), device)
            results.append(learner.prepare(batch, None))
            assert results[-1].losses.devices() == {device}
    found, expected = jax.device_get(results)
    np.testing.assert_allclose(found.losses, expected.losses, rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(*map(jax.tree.leaves, (found.gradient, expected.gradient)), strict=True):
        # Sums in another order leave about 1e-6, and a ReLU that tips leaves more.
        assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_run_that_resumes_with_its_replay_on_the_host_equals_an_unbroken_one(
    agent, full_size_run, tmp_path
):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert "streamed" not in train_afresh(whole, agent, full_size_run, "Runner.num_iterations=3")
    train_afresh(resumed, agent, full_size_run, "Runner.num_iterations=2")
    train_afresh(resumed, agent, full_size_run, "Runner.num_iterations=3", "Runner.device_replay_gb=0")
    assert all(line["updates"] for line in metrics(whole)[1:])
    assert_same_weights(whole, resumed)
    if not agent.startswith("offline/"):
        assert digests(whole) == digests(resumed)


@pytest.mark.parametrize("sharing", [[], ["--mps", "--gin_bindings=Runner.command_buffers=True"]])
def test_five_seeds_share_the_gpu_and_each_logs_what_it_would_alone(tmp_path, sharing):
    settings = as_flags([*ONLINE[1:], *REPLAY, "Runner.num_iterations=2", "Runner.evaluation_steps=100"])
    flags = ["--gin_files=configs/dqn.gin", *settings, *sharing]
    assert cli("launch", f"--root={tmp_path / 'five'}", "--games=Breakout", *flags) == 0
    runs = sorted(path.parent for path in tmp_path.glob("five/**/manifest.json"))
    assert len({str(digests(folder)) for folder in runs}) == 5
    assert {manifest(folder)["platforms"][0]["platform"]["compute_path"] for folder in runs} == {
        "accelerator"
    }
    alone = train(tmp_path / "alone", "--game=Breakout", "--seed=3", *settings, config="dqn.gin")
    assert digests(alone) == digests(runs[2])


def test_a_run_stops_at_once_if_cuda_fails(tmp_path):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "99"}
    result = run(train_command(tmp_path / "run", *ONLINE, "Runner.num_iterations=1"), env=environment)
    assert result.returncode and "JAX has only the CPU" in result.stderr and "CUDA_ERROR" in result.stderr
    assert not (tmp_path / "run").exists()
