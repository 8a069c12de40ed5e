"""The gin names of google-research/batch_rl and Dopamine, and the defaults that they imply."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from batch_rl.config._statements import Binding, Import

# Old files import these only to register configurables, which need no import here.
OLD_IMPORTS = re.compile(r"(dopamine|batch_rl|gin\.tf)(\.|$)")
AGENT_CLASS = re.compile(
    r"(?P<prefix>Logged|FixedReplay|Jax|)(?P<kind>DQN|Quantile|Rainbow|MultiHeadDQN|Random)Agent"
)
FAMILIES = {
    "DQN": "dqn",
    "Quantile": "quantile",
    "Rainbow": "c51",
    "MultiHeadDQN": "multi_head_dqn",
    "Random": "random",
}
AGENT_NAMES = {"rainbow": "c51", "jax_dqn": "dqn", "jax_quantile": "quantile", "jax_rainbow": "c51"}
# Per family, the old agent parameters that belong to a network or a loss here.
PART_OF = {
    "dqn": {"loss_type": "dqn_loss"},
    "quantile": {"num_atoms": "QuantileNetwork", "kappa": "quantile_loss", "minq_weight": "cql_loss"},
    "c51": {"num_atoms": "CategoricalNetwork", "vmax": "CategoricalNetwork"},
    "multi_head_dqn": {"num_heads": "MultiHeadNetwork", "transform_strategy": "multi_head_loss"},
}
# Where the old classes' defaults differ from ours.
CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "quantile": {"Agent.target_update_period": 10_000, "Agent.epsilon_eval": 0.05},
    "multi_head_dqn": {
        "MultiHeadNetwork.num_heads": 1,
        "Optimizer.name": "rmsprop",
        "Optimizer.learning_rate": 2.5e-4,
        "Optimizer.eps": 1e-5,
    },
}
ONLINE_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "quantile": {
        "Agent.replay_scheme": "prioritized",
        "Agent.min_replay_history": 50_000,
        "Agent.epsilon_train": 0.1,
        "Agent.epsilon_decay_period": 1_000_000,
    },
    "c51": {"Agent.replay_scheme": "prioritized"},
}
BUFFER = re.compile(r"(Wrapped|OutOfGraph|)(Logged|Fixed|)(Prioritized|)ReplayBuffer")
RUNNER = re.compile(r"(Logged|FixedReplay|Train|)Runner")
SAMPLER = "PrioritizedSamplingDistribution"
_FUNCTIONS = ("create_runner", "create_agent", "create_atari_environment", "AtariPreprocessing", SAMPLER)
# Suggested when a selector is misspelt.
COMMON_SELECTORS = ("LoggedDQNAgent", "LoggedRunner", "FixedReplayRunner", "create_atari_environment")
RENAMED = {
    "create_atari_environment.game_name": "Environment.game_name",
    "create_atari_environment.sticky_actions": "Environment.sticky_actions",
    "AtariPreprocessing.frame_skip": "Environment.frame_skip",
    "AtariPreprocessing.screen_size": "Environment.screen_size",
}
# Parameters that change nothing about the experiment.
IGNORED = {
    "tf_device": "JAX picks the device",
    "debug_mode": "metrics are always logged",
    "summary_writing_frequency": "metrics are logged once per iteration",
    "max_tf_checkpoints_to_keep": "the newest two checkpoints are kept",
    "log_every_n": "every iteration is logged",
    "use_staging": "batches are always sampled ahead",
}
# Parameters of which only one value is supported.
FIXED = {
    "terminal_on_life_loss": False,
    "clip_rewards": True,
    "priority_exponent": 1.0,
    "num_convex_combinations": 1,
    "anneal_learning_rate": False,
    "use_legacy_gym": False,
    "use_ppo_preprocessing": False,
    "init_checkpoint_dir": None,
}


class Flavour(NamedTuple):
    """One way to name an optimiser: the selector of its parameters, their names here, and its defaults."""

    selector: str
    names: dict[str, str]
    defaults: dict[str, Any]


_JAX_NAMES = {name: name for name in ("learning_rate", "eps", "beta1", "beta2", "centered")}
_JAX_DEFAULTS = {"learning_rate": 6.25e-5, "eps": 1.5e-4}
FLAVOURS = {
    "AdamOptimizer": Flavour(
        "AdamOptimizer",
        {"learning_rate": "learning_rate", "epsilon": "eps", "beta1": "beta1", "beta2": "beta2"},
        {"name": "adam", "learning_rate": 1e-3, "eps": 1e-8},
    ),
    "RMSPropOptimizer": Flavour(
        "RMSPropOptimizer",
        {"epsilon": "eps", **{name: name for name in ("learning_rate", "decay", "momentum", "centered")}},
        {"name": "rmsprop", "learning_rate": 1e-3, "eps": 1e-10, "decay": 0.9, "centered": False},
    ),
    "adam": Flavour("create_optimizer", _JAX_NAMES, {"name": "adam", **_JAX_DEFAULTS}),
    "rmsprop": Flavour(
        "create_optimizer",
        {**_JAX_NAMES, "beta2": "decay"},
        {"name": "rmsprop", **_JAX_DEFAULTS, "decay": 0.999, "centered": False, "initial_scale": 0.0},
    ),
}
OPTIMIZER_SELECTORS = {flavour.selector for flavour in FLAVOURS.values()}


def short_selector(binding: Binding) -> str:
    """The selector without the modules that old files put before it."""
    return binding.selector.rpartition(".")[2]


def is_old(binding: Binding) -> bool:
    """Whether the binding names a class or function of the old code."""
    if binding.selector in ("Runner", "batch_rl.Runner"):  # We have a Runner too, without these parameters.
        return binding.parameter in IGNORED or binding.parameter in FIXED
    short = short_selector(binding)
    is_class = any(pattern.fullmatch(short) for pattern in (AGENT_CLASS, BUFFER, RUNNER))
    return is_class or short in _FUNCTIONS or short in OPTIMIZER_SELECTORS


def has_old_names(imports: Sequence[Import], bindings: Sequence[Binding], agent_flag: str | None) -> bool:
    agents = [agent_flag, *(binding.value for binding in bindings if binding.name == "Agent.name")]
    return (
        any(OLD_IMPORTS.match(statement.module) for statement in imports)
        or any(map(is_old, bindings))
        or any(str(name).lower() in AGENT_NAMES for name in agents)
    )
