"""Refuses settings that are valid one by one, and do not work together."""

from batch_rl.config.settings import Config
from batch_rl.dataset.subsets import parse_subset
from batch_rl.errors import UserError

_MAX_PRIORITIES = 100_000_000
_MAX_ROLLOUT_STEPS = 1_000_000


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
        parse_subset(config.data.subset)
        if not agent.offline_rows:
            raise UserError(
                f"Agent.offline_share = {agent.offline_share} is less than one of a batch's {agent.batch_size} "
                "transitions. Raise it, or Agent.batch_size."
            )
    if agent.uses_rollouts:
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


def check_offline(config: Config) -> None:
    agent = config.agent
    parse_subset(config.data.subset)
    if agent.network is None or agent.loss is None:
        raise UserError(f"The {agent.name} agent learns nothing offline. Use a config in configs/offline.")
    if 0 < config.runner.training_steps < agent.update_period:
        raise UserError("Runner.training_steps must be 0, or at least Agent.update_period.")


def check_scheme(config: Config) -> None:
    """Checks a settled config's `Agent.replay_scheme`. A run that has begun may keep another than its agent's."""
    agent, scheme = config.agent, config.agent.replay_scheme
    if config.offline and scheme != "uniform":
        raise UserError(f"replay_scheme = {scheme!r} is not supported offline. Set it to 'uniform'.")
    if not agent.uses_rollouts or not agent.network or config.runner.behaviour_policy:
        return
    if agent.offline_share:
        raise UserError("Rollouts cannot be mixed with fixed data. Use a replay, or no Agent.offline_share.")
    steps = config.runner.num_envs * agent.rollout_length
    rollout = f"A rollout has {steps:,} steps (Runner.num_envs x Agent.rollout_length)"
    if steps > _MAX_ROLLOUT_STEPS:
        raise UserError(f"{rollout}, and the limit is {_MAX_ROLLOUT_STEPS:,}, since its frames are held raw.")
    if steps % agent.batch_size:
        raise UserError(f"{rollout}, which are not whole batches of {agent.batch_size}. Change one of these.")
