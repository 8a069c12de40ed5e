"""Tells the old gin names from ours and the user's, and lists those that need no agent to be understood."""

import re
from collections.abc import Mapping, Sequence

from batch_rl.config._presets import PRESETS
from batch_rl.config._statements import Binding

# Old files import these only to register configurables, which need no import here.
_IMPORTS = re.compile(r"(dopamine|batch_rl|gin\.tf)(\.|$)")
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
AGENT_CLASS = re.compile(rf"(Logged|FixedReplay|OfflineJax|Jax|)(?P<kind>{'|'.join(FAMILIES)})Agent")
BUFFER = re.compile(r"(Wrapped|OutOfGraph|Jax|)(Logged|Fixed|)(Prioritized|)ReplayBuffer")
RUNNER = re.compile(r"(Logged|FixedReplay|Train|)Runner")
RUNNER_ENVIRONMENT = ("game_name", "sticky_actions")  # Dopamine 1 had these in its Runner.
OPTIMIZERS = ("AdamOptimizer", "RMSPropOptimizer", "create_optimizer")
_SAMPLER = "PrioritizedSamplingDistribution"
_FUNCTIONS = ("create_runner", "create_agent", "create_atari_environment", "AtariPreprocessing", _SAMPLER)
# Suggested when a selector is misspelt.
COMMON_SELECTORS = ("LoggedDQNAgent", "LoggedRunner", "FixedReplayRunner", "create_atari_environment")
# The functions' parameters that `Environment` has under the same names.
ENVIRONMENT = (
    *(f"create_atari_environment.{name}" for name in RUNNER_ENVIRONMENT),
    *(f"AtariPreprocessing.{name}" for name in ("frame_skip", "screen_size", "terminal_on_life_loss")),
)
_SAVING = ("checkpoint_file_prefix", "sentinel_file_identifier", "checkpoint_frequency")
_KEPT = "each iteration saves its shard and a checkpoint, and the newest two checkpoints are kept"
_METRICS = "metrics go to metrics.jsonl and TensorBoard"
# Parameters that change nothing about the experiment, and why. Those that are listed with their class tell a class
# of Dopamine's that only saves or logs from a user's class of the same name.
IGNORED = {
    "tf_device": "JAX picks the device",
    "debug_mode": "metrics are always logged",
    "summary_writing_frequency": "metrics are logged once per iteration",
    "max_tf_checkpoints_to_keep": _KEPT,
    "log_every_n": "every iteration is logged",
    "use_staging": "batches are always sampled ahead",
    "num_buffers_to_load": "batches are drawn from all the shards at once",
    "use_tfds": "the data is read from --replay_dir",
    **dict.fromkeys(("collector_allowlist", "logging_file_prefix", "use_legacy_logger"), _METRICS),
    "fine_grained_print_to_console": _METRICS,
    **dict.fromkeys(("checkpoint_file_prefix", "allow_partial_reload"), "a run always resumes whole"),
    **dict.fromkeys(("checkpoint_duration", "keep_every"), _KEPT),
    "max_sample_attempts": "no draw ever has to be repeated",
    "compress": "frames are always compressed",
    "continuous_action_threshold": "actions are discrete",
    f"{_SAMPLER}.seed": "all random numbers follow from Runner.seed",
    f"{_SAMPLER}.max_capacity": "the priorities follow the replay's capacity",
    **{f"Checkpointer.{name}": _KEPT for name in (*_SAVING, "checkpoint_duration", "keep_every")},
    "Logger.logs_duration": "metrics.jsonl keeps every iteration",
    "CollectorDispatcher.collectors": _METRICS,
    "ConsoleCollector.save_to_file": _METRICS,
    "get_latest_checkpoint_number.sentinel_file_identifier": "a run always resumes whole",
}
# Parameters of which only one value is supported. Text stands for a reference whose name ends in it.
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
    "create_environment_fn": "create_atari_environment",
    "observation_dtype": "uint8",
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


def short_name(binding: Binding) -> str:
    """Returns the name without the modules that old files put before it."""
    return f"{binding.owner}.{binding.parameter}"


def is_old(binding: Binding) -> bool:
    """Whether the binding names a class or function of the old code."""
    if binding.selector in ("Runner", "batch_rl.Runner"):  # We have a Runner too, without these parameters.
        return binding.parameter in (*IGNORED, *FIXED, *RUNNER_ENVIRONMENT)
    patterns = (AGENT_CLASS.pattern, BUFFER.pattern, RUNNER.pattern, *NOT_HERE, *_FUNCTIONS, *OPTIMIZERS)
    return short_name(binding) in IGNORED or any(re.fullmatch(pattern, binding.owner) for pattern in patterns)


def suits_run(binding: Binding, offline: bool) -> bool:
    """Whether the old code used the binding's class in this kind of run."""
    return not re.search("Logged" if offline else "Fixed|Offline", binding.owner)


def ignored(binding: Binding, reason: str) -> str:
    return f"{binding.name} is ignored: {reason}."


def has_old_names(bindings: Sequence[Binding], agent_flag: str | None) -> bool:
    labels = {str(binding.value).lower() for binding in bindings if binding.name == "Agent.name"}
    old_agents = (labels - PRESETS.keys() | {str(agent_flag).lower()}) & AGENT_NAMES.keys()
    return bool(old_agents) or any(map(is_old, bindings))


def without_old_imports(imports: Mapping[str, str]) -> dict[str, str]:
    return {module: where for module, where in imports.items() if not _IMPORTS.match(module)}
