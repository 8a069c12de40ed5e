"""Lets a stock Dopamine JAX agent log into this format, and train from it. Needs the `dopamine` extra.

Import this module before Dopamine itself: it stands in for two packages without which Dopamine's agents
do not import.
"""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from batch_rl.arguments import check_positive
from batch_rl.dataset.reader import Dataset
from batch_rl.dataset.writer import DatasetWriter, custom_environment
from batch_rl.envs.atari import atari_environment
from batch_rl.errors import UserError, require
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.manifest import EnvironmentSpec

__all__ = ["log_experience", "train_offline"]


class _Placeholder(types.ModuleType):
    """A module with every attribute, none of which can be called."""

    def __getattr__(self, name: str) -> "_Placeholder":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Placeholder(f"{self.__name__}.{name}")

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (object,)  # Dopamine subclasses one attribute as it is imported.

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(f"{self.__name__} is only a placeholder, as its package does not import here.")


def _stand_in(module: str) -> None:
    try:
        importlib.import_module(module)
    except (ImportError, AttributeError):
        parts = module.split(".")
        for name in [name for name in sys.modules if name.partition(".")[0] == parts[0]]:
            del sys.modules[name]
        for count in range(1, len(parts) + 1):
            sys.modules[".".join(parts[:count])] = _Placeholder(".".join(parts[:count]))


require("dopamine", "dopamine")
# Only Dopamine's PPO and continuous-control code calls these. It does not declare the first, and the second
# fails on current JAX.
_stand_in("baselines.common.atari_wrappers")
_stand_in("tensorflow_probability.substrates.jax")


@contextlib.contextmanager
def log_experience(runner: Any, path: PathLike, *, shard_steps: int = 250_000) -> Iterator[None]:
    """Logs the training episodes that a Dopamine `Runner` plays inside the `with` block, as a dataset.

    Example:
        with log_experience(runner, "data/dopamine/Breakout/1"):
            runner.run_experiment()

    Args:
        runner: a `Runner` with a JAX agent. An Atari game must use the minimal action set, and a sticky
            probability of 0 or 0.25. Evaluation episodes are not logged.
        path: a new folder for the dataset, which `open_dataset` can then read.
        shard_steps: a shard is written whenever the finished episodes hold this many steps.
    """
    environment, agent = runner._environment, runner._agent
    spec = _describe(runner)
    with DatasetWriter(path, spec, agent=type(agent).__name__, shard_steps=shard_steps) as writer:
        runner._environment = logging = _LoggingEnvironment(environment, agent, writer, spec)
        try:
            yield
        finally:
            runner._environment = environment
            logging.end_episode(truncated=True)


def _describe(runner: Any) -> EnvironmentSpec:
    environment, agent = runner._environment, runner._agent
    inner = environment.environment.unwrapped
    if not hasattr(inner, "ale"):
        shape, actions = environment.observation_space.shape, int(environment.action_space.n)
        return custom_environment(inner.spec.id, shape, actions, observation_dtype=np.float32)
    stickiness = inner.ale.getFloat("repeat_action_probability")
    spec = atari_environment(
        inner._game,
        sticky_actions=stickiness > 0,
        frame_skip=environment.frame_skip,
        screen_size=environment.screen_size,
        stack_size=agent.stack_size,
        max_episode_steps=runner._max_steps_per_episode,
    )
    if (spec.sticky_probability, spec.num_actions) != (stickiness, environment.action_space.n):
        raise UserError("Only the minimal action set, with sticky probability 0 or 0.25, can be logged.")
    return spec


class _LoggingEnvironment:
    """Logs episodes by wrapping the environment, since the agent sees neither raw rewards nor final frames."""

    def __init__(self, environment: Any, agent: Any, writer: DatasetWriter, spec: EnvironmentSpec):
        self._environment, self._agent, self._writer = environment, agent, writer
        self._frame_shape = spec.observation_shape
        self._frames: list[Any] = []  # Empty during evaluation.
        self._actions: list[int] = []
        self._rewards: list[float] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._environment, name)

    def reset(self) -> Any:
        self.end_episode(truncated=True)  # The runner's time limit tells the environment nothing.
        observation = self._environment.reset()
        if not self._agent.eval_mode:
            self._add_frame(observation)
        return observation

    def step(self, action: Any) -> Any:
        result = self._environment.step(action)
        if self._frames:
            self._add_frame(result[0])
            self._actions.append(int(action))
            self._rewards.append(float(result[1]))
            if self._environment.game_over:
                self.end_episode(truncated=False)
        return result

    def _add_frame(self, observation: Any) -> None:
        self._frames.append(np.array(observation).reshape(self._frame_shape))

    def end_episode(self, *, truncated: bool) -> None:
        frames, actions, rewards = self._frames, self._actions, self._rewards
        self._frames, self._actions, self._rewards = [], [], []
        if actions:
            self._writer.add_episode(frames, actions, rewards, truncated=truncated)


def train_offline(agent: Any, data: Dataset, updates: int, *, seed: int | None = None) -> None:
    """Trains a Dopamine agent in place, with its own training step, on batches from a dataset.

    Time-outs count as terminal, as in the 2019 data. The agent's own replay buffer is left untouched.

    Example:
        agent.eval_mode = False
        train_offline(agent, batch_rl.open_dataset("data/Breakout/1"), updates=10_000)

    Args:
        agent: a Dopamine JAX agent with `replay_scheme="uniform"`, and the data's action count and stack size.
            Its batch size, `update_horizon` and `gamma` shape the batches.
        data: the result of `open_dataset`.
        updates: how many gradient updates to make.
        seed: seeds the draws of the batches. With None they differ every time.
    """
    check_positive(updates=updates)
    if agent._replay_scheme != "uniform":
        raise UserError("Offline batches are uniform. Create the agent with replay_scheme='uniform'.")
    if (agent.num_actions, agent.stack_size) != (data.num_actions, data.environment.stack_size):
        raise UserError(
            f"The agent has {agent.num_actions} actions and stacks {agent.stack_size} frames, but the data "
            f"has {data.num_actions} and {data.environment.stack_size}."
        )
    own = agent._replay
    agent._replay = _DatasetReplay(agent, data, seed)
    try:
        for _ in range(updates * agent.update_period):
            agent._train_step()
    finally:
        agent._replay = own


class _DatasetReplay:
    """As much of Dopamine's `ReplayBuffer` as a training step uses."""

    def __init__(self, agent: Any, data: Dataset, seed: int | None):
        self.add_count = agent.min_replay_history + 1
        self._shape = (-1, *agent.observation_shape, agent.stack_size)
        self._batches = data.batches(
            agent._replay._batch_size, seed, n_step=agent.update_horizon, gamma=agent.gamma
        )

    def sample(self, *, with_sample_metadata: bool) -> tuple[Any, None]:
        batch = next(self._batches)
        elements = types.SimpleNamespace(
            state=batch.state.reshape(self._shape),
            action=batch.action,
            reward=batch.reward,
            next_state=batch.next_state.reshape(self._shape),
            is_terminal=batch.terminal | batch.truncated,
        )
        return elements, None
