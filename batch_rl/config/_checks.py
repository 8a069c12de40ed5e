"""Refuses or reports settings that are valid one by one, and do not work together."""

from collections.abc import Iterable, Mapping
from typing import Any

from batch_rl.agents.optimizer import Optimizer
from batch_rl.agents.settings import Agent
from batch_rl.config.settings import Config
from batch_rl.dataset.subsets import parse_subset
from batch_rl.errors import UserError

_MAX_PRIORITIES = 100_000_000
_MAX_ROLLOUT_STEPS = 1_000_000
_RMSPROP_ONLY = ("decay", "momentum", "centered", "initial_scale")
_NOT_USED_BY = {**dict.fromkeys(("adam", "adamw", "radam"), _RMSPROP_ONLY), "rmsprop": ("beta1", "beta2")}


def idle_settings(effective: Mapping[str, Any], bound: Iterable[str]) -> dict[str, str]:
    """Returns the settings that have no effect, given the others, each with the reason.

    `effective` has the value of every parameter that the run records, and `bound` names those that the config sets.
    """
    name = effective["Optimizer.name"]
    idle = {
        f"Optimizer.{key}": f"{name} has no such setting"
        for key in _NOT_USED_BY[name]
        if effective[f"Optimizer.{key}"] != getattr(Optimizer, key)
    }
    if effective["Optimizer.factory"]:
        kept = ("Optimizer.factory", "Optimizer.max_grad_norm")
        replaced = [key for key in bound if key.startswith("Optimizer.") and key not in kept]
        idle = dict.fromkeys(replaced, "Optimizer.factory builds the optimiser")
    decay_period = effective.get("Agent.horizon_decay_period", Agent.horizon_decay_period)
    if decay_period != Agent.horizon_decay_period and not effective["Agent.first_update_horizon"]:
        idle["Agent.horizon_decay_period"] = "Agent.first_update_horizon is not set"
    if effective["Agent.torso"] and effective["Agent.network"] is None:
        idle["Agent.torso"] = "this agent has no network"
    return idle


def one_head_note(effective: Mapping[str, Any]) -> list[str]:
    """The 2019 code's default is one head, so a config written for it can get plain DQN by accident."""
    if effective.get("MultiHeadNetwork.num_heads") == 1 and "multi_head_loss.transform_strategy" in effective:
        return ["With one head, this agent is plain DQN. REM and the ensemble have num_heads = 200."]
    return []


def check_online(config: Config) -> None:
    agent, runner, environment = config.agent, config.runner, config.environment
    if (environment.game_name is None) == (environment.gym_id is None):
        raise UserError(
            "No game is chosen. Pass --game=Breakout, or bind Environment.gym_id."
            if environment.gym_id is None
            else f"The config plays {environment.gym_id}, so it cannot also play {environment.game_name}. "
            "Drop --game, or pass an Atari config such as configs/dqn.gin."
        )
    if runner.training_steps < 1:
        raise UserError("Runner.training_steps must be at least 1 in an online run.")
    if (agent.network is None) != (agent.loss is None) or (agent.network is None and agent.name != "random"):
        raise UserError("Bind both Agent.network and Agent.loss, or use Agent.name = 'random' and neither.")
    if agent.network is None and runner.behaviour_policy:
        raise UserError("The random agent cannot play Runner.behaviour_policy. Use `batch-rl collect`.")
    if agent.network is None or runner.behaviour_policy:
        return
    if agent.offline_share:
        _check_share(config)
    if agent.uses_rollouts:
        _check_rollouts(agent, runner.num_envs)
        return
    if agent.replay_scheme == "prioritized" and agent.replay_capacity > _MAX_PRIORITIES:
        raise UserError(
            f"Prioritised replay holds at most {_MAX_PRIORITIES:,} steps, since every checkpoint stores a priority "
            f"for each, and replay_capacity is {agent.replay_capacity:,}. Lower it, or use uniform replay."
        )
    if agent.replay_capacity < agent.min_replay_history:
        raise UserError(
            f"replay_capacity ({agent.replay_capacity:,}) is smaller than the warm-up, min_replay_history "
            f"({agent.min_replay_history:,}). Raise the first or lower the second."
        )
    if agent.replay_capacity < (least := runner.num_envs * (agent.longest_horizon + 1)):
        raise UserError(f"replay_capacity must be at least {least}, for these emulators and update_horizon.")


def _check_share(config: Config) -> None:
    agent = config.agent
    parse_subset(config.data.subset)
    if agent.uses_rollouts:
        raise UserError(
            "Rollouts cannot be mixed with fixed data. Drop Agent.offline_share, or use a replay."
        )
    if not agent.offline_rows:
        raise UserError(
            f"Agent.offline_share = {agent.offline_share} is less than one of a batch's {agent.batch_size} "
            "transitions. Raise it, or Agent.batch_size."
        )


def _check_rollouts(agent: Agent, num_envs: int) -> None:
    steps = num_envs * agent.rollout_length
    rollout = f"A rollout has {steps:,} steps (Runner.num_envs x Agent.rollout_length)"
    if steps > _MAX_ROLLOUT_STEPS:
        raise UserError(f"{rollout}, and the limit is {_MAX_ROLLOUT_STEPS:,}, since its frames are held raw.")
    if steps % agent.batch_size:
        raise UserError(
            f"{rollout}, which do not make whole batches of {agent.batch_size}. Change one of the three."
        )


def check_offline(config: Config) -> None:
    parse_subset(config.data.subset)
    if config.agent.replay_scheme != "uniform":
        raise UserError(
            f"replay_scheme = {config.agent.replay_scheme!r} is not supported offline. Set it to 'uniform'."
        )
    if config.agent.network is None or config.agent.loss is None:
        raise UserError(
            f"The {config.agent.name} agent learns nothing offline. Use a config in configs/offline."
        )
    if 0 < config.runner.training_steps < config.agent.update_period:
        raise UserError("Runner.training_steps must be 0, or at least Agent.update_period.")
