import fcntl
import functools
import os
import shutil
import sys
import tempfile
from importlib.metadata import version

import pytest
from helpers import SMALL_ATARI, TINY, train
from hypothesis import HealthCheck, settings

from batch_rl.envs import atari
from batch_rl.frames import native

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Without credentials, an S3 client would ask the cloud's metadata service for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# The tests spend more time compiling their tiny programs than running them.
xla_flags = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
# Two more flags halve that again, but a later XLA aborts on any that it has dropped.
if version("jaxlib").startswith("0.10."):
    xla_flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", xla_flags)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CARTPOLE = ("--seed=1", "Runner.num_iterations=6", "Runner.evaluation_steps=0")


def pytest_configure(config):
    state = tempfile.TemporaryDirectory(prefix="batch_rl_state_")  # The list of the user's own modules.
    config.add_cleanup(state.cleanup)
    os.environ["XDG_STATE_HOME"] = state.name
    os.environ["BATCH_RL_CACHE"] = f"{state.name}/cache"
    # The tests compile the same few programs many times, in many processes.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="batch_rl_jax_")
        config.add_cleanup(cache.cleanup)
        os.environ.update(
            JAX_COMPILATION_CACHE_DIR=cache.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
        )


@pytest.fixture(scope="session", autouse=True)
def one_console_per_description():
    """Loading a ROM is slow, and `atari_environment` only asks the console for its actions. Emulators get new ones."""
    load, kept = atari._load, functools.lru_cache(maxsize=None, typed=True)(atari._load)

    def choose(*arguments):
        describing = sys._getframe(1).f_code is atari.atari_environment.__code__
        return (kept if describing else load)(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atari, "_load", choose)
        yield


@pytest.fixture(scope="session")
def train_once(tmp_path_factory):
    """Trains a run in the first of xdist's workers to ask for it, and gives each worker a copy of its own."""
    root = tmp_path_factory.getbasetemp()
    shared = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "trained"
    shared.mkdir(exist_ok=True)

    def copy(name, game, *arguments, **options):
        with (shared / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (shared / name).exists():
                train(tmp_path_factory.mktemp("new") / game / "1", *arguments, **options).rename(
                    shared / name
                )
        return shutil.copytree(shared / name, tmp_path_factory.mktemp("data") / game / "1")

    return copy


@pytest.fixture(scope="session")
def atari_run(train_once):
    """Three small iterations of DQN on Breakout, with a policy for each. Copy it before changing it."""
    return train_once("atari", "Breakout", *SMALL_ATARI, "Runner.policy_period=1")


@pytest.fixture(scope="session")
def full_size_run(train_once):
    """Random play of Breakout at 84x84, in which some episodes end and some time out."""
    bindings = ("Runner.num_iterations=2", "Runner.training_steps=700", "Runner.max_steps_per_episode=180")
    return train_once("full_size", "Breakout", "--game=Breakout", "--seed=1", *bindings, config="random.gin")


@pytest.fixture(scope="session")
def tiny_run(train_once):
    return train_once("tiny", "CartPole-v1", *TINY, config="cartpole.gin")


@pytest.fixture(scope="session")
def cartpole_run(train_once):
    """Six short iterations."""
    return train_once("short", "CartPole-v1", *CARTPOLE, "Runner.training_steps=120", config="cartpole.gin")


@pytest.fixture(scope="session")
def skilled_run(train_once):
    """Six iterations in which the agent learns CartPole. Tests that use it are slow."""
    return train_once("skilled", "CartPole-v1", *CARTPOLE, config="cartpole.gin")


@pytest.fixture(scope="session")
def dopamine():
    pytest.importorskip("dopamine", reason="needs the dopamine extra")
    import batch_rl.interop.dopamine

    return batch_rl.interop.dopamine


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of frames."""
    monkeypatch.setenv("BATCH_RL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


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
