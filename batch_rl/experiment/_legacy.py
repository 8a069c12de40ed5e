"""Translates the gin names of google-research/batch_rl and Dopamine into ours.

A setting is honoured, reported as not applying, or refused by name. None is dropped silently.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from batch_rl.errors import UserError, suggest
from batch_rl.experiment._catalog import CUSTOM, PRESETS, parameters
from batch_rl.experiment._gin_source import Binding, Reference
from batch_rl.experiment._gin_values import read_bare_word

# Old files import these only to register configurables, which need no import here.
OLD_IMPORTS = re.compile(r"(dopamine|batch_rl|gin\.tf)(\.|$)")

_AGENT_CLASS = re.compile(
    r"(?P<prefix>Logged|FixedReplay|Jax|)(?P<kind>DQN|Quantile|Rainbow|MultiHeadDQN|Random)Agent"
)
_FAMILIES = {
    "DQN": "dqn",
    "Quantile": "quantile",
    "Rainbow": "c51",
    "MultiHeadDQN": "multi_head_dqn",
    "Random": "random",
}
_AGENT_NAMES = {"rainbow": "c51", "jax_dqn": "dqn", "jax_quantile": "quantile", "jax_rainbow": "c51"}
# Per family, the old agent parameters that belong to a network or a loss here.
_PART_OF = {
    "dqn": {"loss_type": "dqn_loss"},
    "quantile": {"num_atoms": "QuantileNetwork", "kappa": "quantile_loss", "minq_weight": "cql_loss"},
    "c51": {"num_atoms": "CategoricalNetwork", "vmax": "CategoricalNetwork"},
    "multi_head_dqn": {"num_heads": "MultiHeadNetwork", "transform_strategy": "multi_head_loss"},
}
# Where the old classes' defaults differ from ours.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "quantile": {"Agent.target_update_period": 10_000, "Agent.epsilon_eval": 0.05},
    "multi_head_dqn": {
        "MultiHeadNetwork.num_heads": 1,
        "Optimizer.name": "rmsprop",
        "Optimizer.learning_rate": 2.5e-4,
        "Optimizer.eps": 1e-5,
    },
}
_ONLINE_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "quantile": {
        "Agent.replay_scheme": "prioritized",
        "Agent.min_replay_history": 50_000,
        "Agent.epsilon_train": 0.1,
        "Agent.epsilon_decay_period": 1_000_000,
    },
    "c51": {"Agent.replay_scheme": "prioritized"},
}
_BUFFER = re.compile(r"(Wrapped|OutOfGraph|)(Logged|Fixed|)(Prioritized|)ReplayBuffer")
_SAMPLER = "PrioritizedSamplingDistribution"
_RENAMED = {
    "create_atari_environment.game_name": "Environment.game_name",
    "create_atari_environment.sticky_actions": "Environment.sticky_actions",
    "AtariPreprocessing.frame_skip": "Environment.frame_skip",
    "AtariPreprocessing.screen_size": "Environment.screen_size",
}
# Parameters that change nothing about the experiment.
_IGNORED = {
    "tf_device": "JAX picks the device",
    "debug_mode": "metrics are always logged",
    "summary_writing_frequency": "metrics are logged once per iteration",
    "max_tf_checkpoints_to_keep": "the newest two checkpoints are kept",
    "log_every_n": "every iteration is logged",
    "use_staging": "batches are always sampled ahead",
}
# Parameters of which only one value is supported.
_FIXED = {
    "terminal_on_life_loss": False,
    "clip_rewards": True,
    "priority_exponent": 1.0,
    "num_convex_combinations": 1,
    "anneal_learning_rate": False,
    "use_legacy_gym": False,
    "use_ppo_preprocessing": False,
    "init_checkpoint_dir": None,
}


class _Flavour(NamedTuple):
    """One way to name an optimiser: the selector of its parameters, their names here, and its defaults."""

    selector: str
    names: dict[str, str]
    defaults: dict[str, Any]


_JAX_NAMES = {name: name for name in ("learning_rate", "eps", "beta1", "beta2", "centered")}
_JAX_DEFAULTS = {"learning_rate": 6.25e-5, "eps": 1.5e-4}
_FLAVOURS = {
    "AdamOptimizer": _Flavour(
        "AdamOptimizer",
        {"learning_rate": "learning_rate", "epsilon": "eps", "beta1": "beta1", "beta2": "beta2"},
        {"name": "adam", "learning_rate": 1e-3, "eps": 1e-8},
    ),
    "RMSPropOptimizer": _Flavour(
        "RMSPropOptimizer",
        {"epsilon": "eps", **{name: name for name in ("learning_rate", "decay", "momentum", "centered")}},
        {"name": "rmsprop", "learning_rate": 1e-3, "eps": 1e-10, "decay": 0.9, "centered": False},
    ),
    "adam": _Flavour("create_optimizer", _JAX_NAMES, {"name": "adam", **_JAX_DEFAULTS}),
    "rmsprop": _Flavour(
        "create_optimizer",
        {**_JAX_NAMES, "beta2": "decay"},
        {"name": "rmsprop", **_JAX_DEFAULTS, "decay": 0.999, "centered": False, "initial_scale": 0.0},
    ),
}
_OPTIMIZER_SELECTORS = {flavour.selector for flavour in _FLAVOURS.values()}


class Translation(NamedTuple):
    agent_name: str
    bindings: list[Binding]
    notes: list[str]


def translate(bindings: Sequence[Binding], agent_flag: str | None, offline: bool) -> Translation:
    """Chooses the agent, and rewrites old bindings. Ours and users' own pass through."""
    name = _choose_agent(bindings, agent_flag, offline)
    translator = _Translator(name, offline)
    if not any(binding.name == "Agent.name" for binding in bindings):
        translator.apply_class_defaults(bindings)
    for binding in bindings:
        translator.add(binding)
    return translator.finish()


def _short(binding: Binding) -> str:
    return binding.selector.rpartition(".")[2]


def _in_mode(prefix: str, offline: bool) -> bool:
    return not prefix.startswith("Logged" if offline else "Fixed")


def _choose_agent(bindings: Sequence[Binding], flag: str | None, offline: bool) -> str:
    def normal(name: Any) -> str:
        text = str(read_bare_word(name))
        return _AGENT_NAMES.get(text.lower(), text.lower() if text.lower() in PRESETS else text)

    ours = [normal(b.value) for b in bindings if b.name == "Agent.name"]
    theirs = [normal(b.value) for b in bindings if (_short(b), b.parameter) == ("create_agent", "agent_name")]
    classes = [match for binding in bindings if (match := _AGENT_CLASS.fullmatch(_short(binding)))]
    bound = {_FAMILIES[match["kind"]] for match in classes if _in_mode(match["prefix"], offline)}
    flag = flag and normal(flag)
    if ours:
        name = ours[-1]
    elif flag and (flag in bound or not (bound or theirs) or PRESETS.get(flag, CUSTOM).family in bound):
        name = flag
    elif theirs and (theirs[-1] in bound or not bound):
        name = theirs[-1]
    elif len(bound) > 1:
        raise UserError(
            f"The config binds several agents. Choose with --agent_name={'|'.join(sorted(bound))}."
        )
    else:
        name = bound.pop() if bound else "dqn"
    if flag and flag not in (name, PRESETS.get(name, CUSTOM).family):
        raise UserError(
            f"--agent_name={flag} contradicts the config, which selects {name}.{suggest(flag, [name])} "
            "Drop the flag, or pass that agent's gin file."
        )
    return name


class _Translator:
    def __init__(self, name: str, offline: bool):
        self._name = name
        self._family = PRESETS.get(name, CUSTOM).family
        self._offline = offline
        self._out: list[Binding] = []
        self._notes: list[str] = []
        self._flavour: _Flavour | None = None
        self._subsets: dict[int, Binding] = {}  # By the order in which they apply.
        self._train_only: Binding | None = None

    def apply_class_defaults(self, bindings: Sequence[Binding]) -> None:
        """In a file written for an old class, what is not bound has that class's default."""
        for binding in bindings:
            match = _AGENT_CLASS.fullmatch(_short(binding))
            if match and self._selected(match):
                if match["prefix"] == "Jax":
                    self._select_optimizer(dataclasses.replace(binding, value="adam"))
                    if self._family == "dqn":
                        self._emit(binding, "dqn_loss.loss_type", "mse")
                for name, value in _CLASS_DEFAULTS.get(self._family, {}).items():
                    self._emit(binding, name, value)
                if not self._offline:
                    for name, value in _ONLINE_CLASS_DEFAULTS.get(self._family, {}).items():
                        self._emit(binding, name, value)
                return

    def _selected(self, match: re.Match[str]) -> bool:
        return _FAMILIES[match["kind"]] == self._family and _in_mode(match["prefix"], self._offline)

    def _emit(self, origin: Binding, name: str, value: Any) -> None:
        selector, _, parameter = name.partition(".")
        self._out.append(Binding(selector, parameter, value, origin.where))

    def _skip(self, binding: Binding, reason: str) -> None:
        self._notes.append(f"{binding.name} is ignored: {reason}.")

    def add(self, binding: Binding) -> None:
        short, parameter = _short(binding), binding.parameter
        agent, buffer = _AGENT_CLASS.fullmatch(short), _BUFFER.fullmatch(short)
        runner = re.fullmatch(r"(Logged|FixedReplay|Train|)Runner", short)
        others = ("create_runner", "create_agent", "create_atari_environment", "AtariPreprocessing", _SAMPLER)
        if not (agent or buffer or runner or short in others or short in _OPTIMIZER_SELECTORS):
            self._out.append(binding)
        elif "/" in binding.selector:
            raise binding.error(f"{binding.name} has a scope, which batch_rl's own settings do not take.")
        elif agent and not self._selected(agent):
            self._skip(
                binding, f"this run's agent is the {'offline' if self._offline else 'online'} {self._name}"
            )
        elif not _in_mode(runner[1] if runner else buffer[2] if buffer else "", self._offline):
            self._skip(binding, f"this run is {'offline' if self._offline else 'online'}")
        elif parameter in _IGNORED:
            self._skip(binding, _IGNORED[parameter])
        elif parameter in _FIXED:
            if read_bare_word(binding.value) != _FIXED[parameter]:
                raise binding.error(f"{binding.name} is not supported, except as {_FIXED[parameter]}.")
        elif agent:
            self._add_agent(binding)
        elif buffer:
            self._add_buffer(binding)
        elif runner:
            self._emit(binding, f"Runner.{parameter}", binding.value)
        elif short in _OPTIMIZER_SELECTORS:
            self._out.append(binding)  # `finish` knows which optimiser was selected.
        else:
            self._add_function(binding)

    def _add_function(self, binding: Binding) -> None:
        name, value = f"{_short(binding)}.{binding.parameter}", read_bare_word(binding.value)
        if name in _RENAMED:
            self._emit(binding, _RENAMED[name], binding.value)
        elif name == f"{_SAMPLER}.max_capacity":
            self._skip(binding, "the priorities follow the replay's capacity")
        elif name == "create_runner.schedule" and value == "continuous_train":
            self._train_only = binding
        elif name == "create_runner.schedule" and value == "continuous_train_and_eval":
            self._train_only = None
        elif name != "create_agent.agent_name":
            raise binding.error(f"{binding.name} = {value!r} is not supported.{suggest(name, _RENAMED)}")

    def _add_agent(self, binding: Binding) -> None:
        parameter, value = binding.parameter, binding.value
        parts = _PART_OF.get(self._family, {})
        if parameter == "optimizer":
            self._select_optimizer(binding)
        elif parameter in parts:
            if parameter == "minq_weight":
                self._name = "cql"
            if parameter == "transform_strategy":
                self._name = "rem" if str(read_bare_word(value)).upper() == "STOCHASTIC" else "multi_head_dqn"
            self._emit(binding, f"{parts[parameter]}.{parameter}", value)
        elif parameter == "replay_suffix" and self._offline:
            if read_bare_word(value) is not None:
                self._subsets[0] = dataclasses.replace(binding, value=f"million:{read_bare_word(value)}")
        elif parameter == "seed":
            self._emit(binding, "Runner.seed", value)
        elif parameter == "epsilon_fn" and str(value).endswith("linearly_decaying_epsilon"):
            return  # The only schedule here.
        elif parameter in parameters("Agent") and parameter != "name":
            self._emit(binding, f"Agent.{parameter}", value)
        else:
            hint = suggest(parameter, [*parameters("Agent"), *parts, "optimizer"])
            raise binding.error(f"{binding.name} is not supported.{hint}")

    def _add_buffer(self, binding: Binding) -> None:
        value = binding.value
        if binding.parameter == "batch_size":
            self._emit(binding, "Agent.batch_size", value)
        elif binding.parameter not in ("replay_capacity", "max_capacity"):
            hint = suggest(binding.parameter, ["batch_size", "replay_capacity"])
            raise binding.error(f"{binding.name} is not supported.{hint}")
        elif not self._offline:
            self._emit(binding, "Agent.replay_capacity", value)
        elif type(value) not in (int, float) or value < 1:
            raise binding.error(f"{binding.name} must be a whole number of at least 1, not {value!r}.")
        else:  # The old buffer kept the first rows of each million-row shard.
            subset = "all" if value >= 1_000_000 else f"paper:{value / 10_000:.6g}%"
            self._subsets[1] = dataclasses.replace(binding, value=subset)

    def _select_optimizer(self, binding: Binding) -> None:
        value = read_bare_word(binding.value)
        key = value.name.rpartition(".")[2] if isinstance(value, Reference) else str(value)
        if key not in _FLAVOURS:
            raise binding.error(f"{binding.name} = {value!r} is not supported. Use Adam or RMSProp.")
        self._flavour = _FLAVOURS[key]
        # First, so that the optimiser's own bindings win wherever they stand. An earlier choice is void.
        kept = [b for b in self._out if b.selector != "Optimizer"]
        self._out = [
            *(Binding("Optimizer", *item, binding.where) for item in self._flavour.defaults.items()),
            *kept,
        ]

    def finish(self) -> Translation:
        pending, self._out = self._out, []
        names = [read_bare_word(b.value) for b in pending if b.name == "Optimizer.name"]
        default = PRESETS.get(self._name, CUSTOM).bindings.get("Optimizer.name", "rmsprop")
        optimizer = names[-1] if names else default
        usable = (
            [self._flavour]
            if self._flavour
            else [f for f in _FLAVOURS.values() if f.defaults["name"] == optimizer]
        )
        for binding in pending:
            flavour = next((f for f in usable if f.selector == _short(binding)), None)
            if _short(binding) not in _OPTIMIZER_SELECTORS:
                self._out.append(binding)
            elif flavour is None:
                self._skip(binding, "another optimiser is selected")
            elif binding.parameter in flavour.names:
                self._emit(binding, f"Optimizer.{flavour.names[binding.parameter]}", binding.value)
            else:
                raise binding.error(
                    f"{binding.name} is not supported.{suggest(binding.parameter, flavour.names)}"
                )
        if subsets := [b for _, b in sorted(self._subsets.items()) if b.value != "all"]:
            if any(binding.name == "OfflineData.subset" for binding in self._out):
                raise subsets[0].error(
                    f"{subsets[0].name} and OfflineData.subset both choose a subset. Keep one."
                )
            self._emit(subsets[0], "OfflineData.subset", "+".join(binding.value for binding in subsets))
        if self._train_only:
            self._emit(self._train_only, "Runner.evaluation_steps", 0)
            self._notes.append("create_runner.schedule = 'continuous_train' switches evaluation off.")
        return Translation(self._name, self._out, self._notes)
