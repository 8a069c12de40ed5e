import os
import tempfile

import pytest
from helpers import SMALL_ATARI, train, train_tiny
from hypothesis import HealthCheck, settings

from batch_rl.frames import native

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Without credentials, an S3 client would ask the cloud's metadata service for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# The tests spend more time compiling their tiny programs than running them.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    state = tempfile.TemporaryDirectory(prefix="batch_rl_state_")  # The list of the user's own modules.
    config.add_cleanup(state.cleanup)
    os.environ["XDG_STATE_HOME"] = state.name
    # The tests compile the same few programs many times, in many processes.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="batch_rl_jax_")
        config.add_cleanup(cache.cleanup)
        os.environ.update(
            JAX_COMPILATION_CACHE_DIR=cache.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
        )


@pytest.fixture(scope="session")
def atari_run(tmp_path_factory):
    """Three small iterations of DQN on Breakout, with a policy for each. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("data") / "Breakout" / "1"
    train(folder, *SMALL_ATARI, "Runner.policy_period=1")
    return folder


@pytest.fixture(scope="session")
def full_size_run(tmp_path_factory):
    """Random play of Breakout at 84x84, in which some episodes end and some time out."""
    folder = tmp_path_factory.mktemp("data") / "Breakout" / "1"
    bindings = ("Runner.num_iterations=2", "Runner.training_steps=700", "Runner.max_steps_per_episode=180")
    train(folder, "--game=Breakout", "--seed=1", *bindings, config="random.gin")
    return folder


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("data") / "CartPole-v1" / "1")


@pytest.fixture(scope="session")
def cartpole_run(tmp_path_factory):
    """Six short iterations."""
    return train_cartpole(tmp_path_factory, "Runner.training_steps=120")


@pytest.fixture(scope="session")
def skilled_run(tmp_path_factory):
    """Six iterations in which the agent learns CartPole. Tests that use it are slow."""
    return train_cartpole(tmp_path_factory)


def train_cartpole(tmp_path_factory, *more):
    folder = tmp_path_factory.mktemp("data") / "CartPole-v1" / "1"
    options = ("--seed=1", "Runner.num_iterations=6", "Runner.evaluation_steps=0", *more)
    return train(folder, *options, config="cartpole.gin")


@pytest.fixture(scope="session")
def dopamine():
    pytest.importorskip("dopamine", reason="needs the dopamine extra")
    import batch_rl.interop.dopamine

    return batch_rl.interop.dopamine


@pytest.fixture
def library():
    from batch_rl.kernels.native import Unavailable, load

    try:
        return load()
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.fixture(params=["native", "plain"])
def each_build(request, monkeypatch):
    """Runs a test with the native code for frames, and as in an install without a compiler."""
    if request.param == "plain":
        monkeypatch.setattr(native, "library", lambda: None)
    elif not native.library():
        pytest.skip("The native code for frames was not built.")
