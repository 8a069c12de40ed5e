"""Whether a run follows the protocol of the 2019 DQN Replay Dataset. Its manifest records the answer."""

from batch_rl.config._catalog import SETTINGS, defaults_of
from batch_rl.config._presets import PRESETS
from batch_rl.config.settings import Config
from batch_rl.storage.manifest import EnvironmentSpec

# The rest of the Runner's settings decide only how long a run is, where it is cut into shards, and how it is computed.
_COMPARED = ("Agent.", "Optimizer.", "dqn_loss.", "Runner.num_envs", "Environment.terminal_on_life_loss")
_NOT_COMPARED = ("Agent.name", "Agent.epsilon_eval", "Optimizer.beta1", "Optimizer.beta2")
# What the defaults that are None come to, in an Atari run that begins from nothing.
_SETTLED = {"Agent.bootstrap_on_timeout": False, "Agent.epsilon_schedule": "linear"}
_ENVIRONMENT = {
    "kind": "atari",
    "sticky_probability": 0.25,
    "frame_skip": 4,
    "observation_shape": (84, 84),
    "stack_size": 4,
    "max_episode_steps": 27_000,
    "mode": None,
    "difficulty": None,
    "noop_max": 0,
}
_MOST_NAMED = 4


def describe_protocol(config: Config, spec: EnvironmentSpec, inherits_weights: bool = False) -> str:
    """Returns "the 2019 protocol", or "not the 2019 protocol: " and the first few differences."""
    if config.runner.behaviour_policy or not config.agent.network:
        return "not the 2019 protocol: nothing learned while it played"
    # The defaults are the 2019 protocol's.
    original = defaults_of(*SETTINGS, "dqn_loss") | PRESETS["dqn"] | _SETTLED
    found = ["it began from another run's weights"] if inherits_weights else []
    found += [
        f"{name} {getattr(spec, name)}" for name, old in _ENVIRONMENT.items() if getattr(spec, name) != old
    ]
    found += ["the full action space"] if config.environment.full_action_space else []
    found += [
        f"{key} = {value}"
        for key, value in config.bindings.items()
        if key.startswith(_COMPARED)
        and key not in _NOT_COMPARED
        and value not in (repr(original.get(key)), "None")
    ]
    if not found:
        return "the 2019 protocol"
    more = f" and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
    return f"not the 2019 protocol: {', '.join(found[:_MOST_NAMED])}{more}"
