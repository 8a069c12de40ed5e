"""The gin names of google-research/batch_rl and Dopamine, and the defaults that they imply."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from batch_rl.config._presets import PRESETS
from batch_rl.config._statements import Binding, Import

# Old files import these only to register configurables, which need no import here.
OLD_IMPORTS = re.compile(r"(dopamine|batch_rl|gin\.tf)(\.|$)")
AGENT_CLASS = re.compile(
    r"(?P<prefix>Logged|FixedReplay|OfflineJax|Jax|)"
    r"(?P<kind>DQN|Quantile|Rainbow|MultiHeadDQN|Random|ImplicitQuantile|FullRainbow|DR3)Agent"
)
FAMILIES = {
    "DQN": "dqn",
    "Quantile": "quantile",
    "Rainbow": "c51",
    "MultiHeadDQN": "multi_head_dqn",
    "Random": "random",
    "ImplicitQuantile": "iqn",
    "FullRainbow": "full_rainbow",
    "DR3": "dr3",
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
BUFFER = re.compile(r"(Wrapped|OutOfGraph|Jax|)(Logged|Fixed|)(Prioritized|)ReplayBuffer")
RUNNER = re.compile(r"(Logged|FixedReplay|Train|)Runner")
RUNNER_ENVIRONMENT = ("game_name", "sticky_actions")  # Dopamine 1 had these in its Runner.
SAMPLER = "PrioritizedSamplingDistribution"
_FUNCTIONS = ("create_runner", "create_agent", "create_atari_environment", "AtariPreprocessing", SAMPLER)
# Suggested when a selector is misspelt.
COMMON_SELECTORS = ("LoggedDQNAgent", "LoggedRunner", "FixedReplayRunner", "create_atari_environment")
RENAMED = {
    "create_atari_environment.game_name": "Environment.game_name",
    "create_atari_environment.sticky_actions": "Environment.sticky_actions",
    "AtariPreprocessing.frame_skip": "Environment.frame_skip",
    "AtariPreprocessing.screen_size": "Environment.screen_size",
    "AtariPreprocessing.terminal_on_life_loss": "Environment.terminal_on_life_loss",
}
# Parameters that change nothing about the experiment.
IGNORED = {
    "tf_device": "JAX picks the device",
    "debug_mode": "metrics are always logged",
    "summary_writing_frequency": "metrics are logged once per iteration",
    "max_tf_checkpoints_to_keep": "the newest two checkpoints are kept",
    "log_every_n": "every iteration is logged",
    "use_staging": "batches are always sampled ahead",
    "num_buffers_to_load": "batches are drawn from all the shards at once",
    "use_tfds": "the data is read from --replay_dir",
    **dict.fromkeys(
        ("collector_allowlist", "logging_file_prefix", "use_legacy_logger", "fine_grained_print_to_console"),
        "metrics go to metrics.jsonl and TensorBoard",
    ),
    **dict.fromkeys(("checkpoint_file_prefix", "allow_partial_reload"), "a run always resumes whole"),
    **dict.fromkeys(
        ("checkpoint_duration", "keep_every"), "every shard is kept, and the newest two checkpoints"
    ),
    "max_sample_attempts": "no draw ever has to be repeated",
    "compress": "frames are always compressed",
    "continuous_action_threshold": "actions are discrete",
}


class Bookkeeper(NamedTuple):
    """A class of Dopamine's that only saves or logs. Its parameters tell it from a user's class of the same name."""

    parameters: tuple[str, ...]
    why_ignored: str


_SAVING = (
    "checkpoint_file_prefix",
    "sentinel_file_identifier",
    "checkpoint_frequency",
    "checkpoint_duration",
)
BOOKKEEPERS = {
    "Checkpointer": Bookkeeper(
        (*_SAVING, "keep_every"), "each iteration saves a checkpoint, and two are kept"
    ),
    "Logger": Bookkeeper(("logs_duration",), "metrics.jsonl keeps every iteration"),
    "CollectorDispatcher": Bookkeeper(("collectors",), "metrics go to metrics.jsonl and TensorBoard"),
    "ConsoleCollector": Bookkeeper(("save_to_file",), "metrics go to metrics.jsonl and TensorBoard"),
    "get_latest_checkpoint_number": Bookkeeper(("sentinel_file_identifier",), "a run always resumes whole"),
}
# Parameters of which only one value is supported.
FIXED = {
    "distributional": True,
    "mse_loss": False,
    "num_updates_per_train_step": 1,
    "add_return_to_go": False,
    "clip_rewards": True,
    "priority_exponent": 1.0,
    "num_convex_combinations": 1,
    "anneal_learning_rate": False,
    "use_legacy_gym": False,
    "use_ppo_preprocessing": False,
    "init_checkpoint_dir": None,
    "eval_mode": False,
    "summary_writer": None,
    "preprocess_fn": None,
    "vmin": None,
    "observation_shape": (84, 84),
    "extra_storage_types": None,
    "use_locking": False,
    "replay_file_start_index": 0,
    "replay_file_end_index": None,
    "replay_transitions_start_index": 0,
    "num_epochs": None,
}
# Parameters whose old default is a reference. A file may restate it. Each value is the last part of its name.
DEFAULT_REFERENCES = {
    "create_environment_fn": ("create_atari_environment",),
    "observation_dtype": ("uint8",),
}
# Per family, the old names of the network that it has here.
OWN_NETWORKS = {
    "dqn": ("NatureDQNNetwork", "nature_dqn_network", "JAXDQNNetworkWithRepresentations"),
    "quantile": ("QuantileNetwork",),
    "c51": ("RainbowNetwork", "rainbow_network"),
    "multi_head_dqn": ("MultiHeadQNetwork",),
}
# Selectors of old files that cannot run here: why not, and our nearest config.
NOT_HERE = {
    r"(FixedReplay)?MultiNetworkDQNAgent": (
        "that agent trains separate networks. The nearest here is configs/rem.gin, or offline "
        "configs/offline/rem.gin, which has many heads on one network"
    ),
    r"OfflineClassyCQLAgent|JaxReturnConditionedBCAgent": (
        "batch_rl does not have that agent. The nearest are configs/offline/cql.gin and configs/offline/bc.gin"
    ),
    r"create_gym_environment": (
        "Dopamine's files for CartPole and the like use networks and scaling of their own. Start from "
        "configs/cartpole.gin, and set its Environment.gym_id"
    ),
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
    """Returns the selector without the modules that old files put before it."""
    return binding.selector.rpartition(".")[2]


def is_old(binding: Binding) -> bool:
    """Whether the binding names a class or function of the old code."""
    if binding.selector in ("Runner", "batch_rl.Runner"):  # We have a Runner too, without these parameters.
        return binding.parameter in (*IGNORED, *FIXED, *DEFAULT_REFERENCES, *RUNNER_ENVIRONMENT)
    short = short_selector(binding)
    if short in BOOKKEEPERS:
        return binding.parameter in BOOKKEEPERS[short].parameters
    is_class = any(
        pattern.fullmatch(short) for pattern in (AGENT_CLASS, BUFFER, RUNNER, *map(re.compile, NOT_HERE))
    )
    return is_class or short in _FUNCTIONS or short in OPTIMIZER_SELECTORS


def has_old_names(imports: Sequence[Import], bindings: Sequence[Binding], agent_flag: str | None) -> bool:
    agents = [binding.value for binding in bindings if binding.name == "Agent.name"]
    return (
        any(OLD_IMPORTS.match(statement.module) for statement in imports)
        or any(map(is_old, bindings))
        or any(str(name).lower() in AGENT_NAMES.keys() - PRESETS for name in agents)
        or str(agent_flag).lower() in AGENT_NAMES
    )


def own_imports(imports: Sequence[Import]) -> list[Import]:
    return [statement for statement in imports if not OLD_IMPORTS.match(statement.module)]
