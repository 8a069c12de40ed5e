"""Translates the gin names of google-research/batch_rl and Dopamine into ours.

A setting is honoured, reported as not applying, or refused by name. None is dropped silently.
"""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import gin

from batch_rl.config._catalog import parameters
from batch_rl.config._presets import CUSTOM, PRESETS, agent_spelling, check_agent_flag
from batch_rl.config._statements import Binding, Macro, Reference
from batch_rl.config._values import read_bare_word
from batch_rl.config.dopamine._methods import Method, find_method, overruled
from batch_rl.config.dopamine._names import (
    AGENT_CLASS,
    AGENT_NAMES,
    BOOKKEEPERS,
    BUFFER,
    CLASS_DEFAULTS,
    DEFAULT_REFERENCES,
    FAMILIES,
    FIXED,
    FLAVOURS,
    IGNORED,
    NOT_HERE,
    ONLINE_CLASS_DEFAULTS,
    OPTIMIZER_SELECTORS,
    OWN_NETWORKS,
    PART_OF,
    RENAMED,
    RUNNER,
    RUNNER_ENVIRONMENT,
    SAMPLER,
    Flavour,
    is_old,
    short_selector,
)
from batch_rl.errors import UserError, suggest

_OFFLINE_BUFFER_DEFAULTS = {"replay_capacity": 1_000_000, "batch_size": 32}
_SCHEDULES = {"linearly_decaying_epsilon": None, "identity_epsilon": "constant"}


class Translation(NamedTuple):
    bindings: list[Binding]
    preset: str  # The agent whose defaults apply.
    agent_name: str
    notes: list[str]


def translate(bindings: Sequence[Binding], agent_flag: str | None, offline: bool) -> Translation:
    """Chooses the agent, and rewrites old bindings. Bindings of our names, and of the user's, pass through."""
    for pattern, reason in NOT_HERE.items():
        if found := next((b for b in bindings if re.fullmatch(pattern, short_selector(b))), None):
            raise found.error(f"{found.name} is not supported: {reason}.")
    labels = [agent_spelling(binding.value) for binding in bindings if binding.name == "Agent.name"][-1:]
    method = find_method(bindings, [*labels, *filter(None, [agent_flag])], offline)
    name = (*labels, method.name)[0] if method else _choose_agent(bindings, agent_flag, offline)
    translator = _Translator(name, offline, method)
    # A config of ours keeps our defaults. A method's config counts as ours if it names the network or loss.
    marks = ("Agent.network", "Agent.loss") if method and labels else ("Agent.name",)
    if not any(binding.name in marks for binding in bindings):
        translator.apply_class_defaults(bindings)
    for binding in bindings:
        translator.add(binding)
    translated, name, notes = translator.finish()
    requests = {f"--agent_name={agent_flag}": agent_flag, "create_agent.agent_name": _requested(bindings)}
    agreeing = (
        map(_agent_name, (method.name, *method.old_names)) if method else [PRESETS.get(name, CUSTOM).family]
    )
    names = {name, *agreeing}
    for origin, request in requests.items():
        if request and _agent_name(request) not in names:
            notes.append(
                f"{origin} is ignored: the other bindings select {name}. For {request}, pass its gin file."
            )
    return Translation(
        translated, name, "rainbow" if _is_rainbow(name, translated) and not labels else name, notes
    )


def _is_rainbow(name: str, bindings: Sequence[Binding]) -> bool:
    """Dopamine has one class for C51 and Rainbow, which differ in their settings."""
    values = {binding.name: read_bare_word(binding.value) for binding in bindings}
    prioritized = values.get("Agent.replay_scheme") == "prioritized"
    return name == "c51" and prioritized and values.get("Agent.update_horizon", 1) != 1


def _in_mode(prefix: str, offline: bool) -> bool:
    return not prefix.startswith("Logged" if offline else ("Fixed", "Offline"))


def _last_name(value: Any) -> str:
    """Returns the last part of `@module.name` or `%module.name`."""
    return re.split(r"[.@%]", repr(value))[-1] if isinstance(value, Reference | Macro) else ""


def _is_known(reference: Reference) -> bool:
    """Whether a network's name is ours or the user's, and not only the old code's."""
    with contextlib.suppress(ValueError, KeyError):
        return not gin.get_configurable(reference.name).__module__.startswith("dopamine")
    return False


def _agent_name(typed: Any) -> str:
    name = agent_spelling(typed)
    return AGENT_NAMES.get(name.lower(), name)


def _requested(bindings: Sequence[Binding]) -> str | None:
    """Returns the agent that `create_agent.agent_name` asks for."""
    names = [b.value for b in bindings if (short_selector(b), b.parameter) == ("create_agent", "agent_name")]
    return _agent_name(names[-1]) if names else None


def _choose_agent(bindings: Sequence[Binding], flag: str | None, offline: bool) -> str:
    labels = (agent_spelling(b.value) for b in bindings if b.name == "Agent.name")
    ours = [label if label in PRESETS else _agent_name(label) for label in labels]
    theirs = _requested(bindings)
    classes = [match for binding in bindings if (match := AGENT_CLASS.fullmatch(short_selector(binding)))]
    bound = {FAMILIES[match["kind"]] for match in classes if _in_mode(match["prefix"], offline)}
    flag = flag and _agent_name(flag)
    if ours:
        name = ours[-1]
    elif flag and (flag in bound or not (bound or theirs) or PRESETS.get(flag, CUSTOM).family in bound):
        name = flag
    elif theirs and (theirs in bound or not bound):
        name = theirs
    elif len(bound) > 1:
        raise UserError(
            f"The config binds several agents. Choose with --agent_name={'|'.join(sorted(bound))}."
        )
    else:
        name = bound.pop() if bound else "dqn"
    if flag and not ours and name != flag and name not in PRESETS:
        raise UserError(f"--agent_name={flag} contradicts the config, which selects {name}. Drop the flag.")
    check_agent_flag(flag, name)
    return name


class _Translator:
    def __init__(self, name: str, offline: bool, method: Method | None):
        self._name, self._method = name, method
        self._family = method.name if method else PRESETS.get(name, CUSTOM).family
        self._in_lab = False  # Whether the file is from Dopamine's offline lab.
        self._offline = offline
        self._out: list[Binding] = []
        self._notes: list[str] = []
        self._ours: set[str] = set()  # What was bound under its name here.
        self._flavour: Flavour | None = None
        self._subsets: dict[int, Binding] = {}  # By the order in which they apply.
        self._train_only: Binding | None = None
        self._own_optimizer: list[str] = []  # What was bound under our name, since the last choice.

    def apply_class_defaults(self, bindings: Sequence[Binding]) -> None:
        """In a file written for an old class, what is not bound has that class's default."""
        lab = [b for b in bindings if short_selector(b).startswith(("JaxFixed", "OfflineJax"))]
        if lab and self._offline:  # Dopamine's offline agents count their periods in updates.
            self._emit(lab[0], "Agent.update_period", 1)
            self._in_lab = True
        for binding in bindings:
            match = AGENT_CLASS.fullmatch(short_selector(binding))
            if match and self._selected(match):
                if match["prefix"].endswith("Jax"):
                    self._select_optimizer(dataclasses.replace(binding, value="adam"))
                    if self._family == "dqn":
                        self._emit(binding, "dqn_loss.loss_type", "mse")
                defaults = self._method.defaults if self._method else CLASS_DEFAULTS.get(self._family, {})
                for name, value in defaults.items():
                    self._emit(binding, name, value)
                if not self._offline:
                    for name, value in ONLINE_CLASS_DEFAULTS.get(self._family, {}).items():
                        self._emit(binding, name, value)
                return

    def _selected(self, match: re.Match[str]) -> bool:
        if self._method:
            return match[0] in self._method.classes
        return FAMILIES[match["kind"]] == self._family and _in_mode(match["prefix"], self._offline)

    def _emit(self, origin: Binding, name: str, value: Any) -> None:
        selector, _, parameter = name.partition(".")
        self._out.append(Binding(selector, parameter, value, origin.where))

    def _skip(self, binding: Binding, reason: str) -> None:
        self._notes.append(f"{binding.name} is ignored: {reason}.")

    def add(self, binding: Binding) -> None:
        short, parameter = short_selector(binding), binding.parameter
        agent, buffer = AGENT_CLASS.fullmatch(short), BUFFER.fullmatch(short)
        runner = RUNNER.fullmatch(short)
        if not is_old(binding):
            self._out.append(binding)
            self._ours.add(binding.name)
            if binding.selector == "Optimizer":
                self._own_optimizer.append(binding.name)
        elif "/" in binding.selector:
            raise binding.error(f"{binding.name} has a scope, which batch_rl's own settings do not take.")
        elif short in BOOKKEEPERS:
            self._skip(binding, BOOKKEEPERS[short].why_ignored)
        elif agent and not self._selected(agent):
            self._skip(
                binding, f"this run's agent is the {'offline' if self._offline else 'online'} {self._name}"
            )
        elif not _in_mode(runner[1] if runner else buffer[2] if buffer else "", self._offline):
            self._skip(binding, f"this run is {'offline' if self._offline else 'online'}")
        elif parameter in IGNORED:
            self._skip(binding, IGNORED[parameter])
        elif parameter in FIXED:
            if read_bare_word(binding.value) != FIXED[parameter]:
                raise binding.error(f"{binding.name} is not supported, except as {FIXED[parameter]}.")
        elif parameter in DEFAULT_REFERENCES:
            if _last_name(binding.value) not in (names := DEFAULT_REFERENCES[parameter]):
                raise binding.error(f"{binding.name} is not supported, except as {names[0]}.")
        elif parameter == "stack_size" or (runner and parameter in RUNNER_ENVIRONMENT):
            self._emit(binding, f"Environment.{parameter}", binding.value)
        elif parameter == "replay_suffix" and self._offline:
            self._add_suffix(binding)
        elif agent:
            self._add_agent(binding)
        elif buffer:
            self._add_buffer(binding)
        elif runner:
            self._emit(binding, f"Runner.{parameter}", binding.value)
        elif short in OPTIMIZER_SELECTORS:
            self._out.append(binding)  # `finish` knows which optimiser was selected.
        else:
            self._add_function(binding)

    def _add_function(self, binding: Binding) -> None:
        name, value = f"{short_selector(binding)}.{binding.parameter}", read_bare_word(binding.value)
        if name in RENAMED:
            self._emit(binding, RENAMED[name], binding.value)
            if binding.parameter == "terminal_on_life_loss" and value and not self._offline:
                self._notes.append(
                    "A lost life ends the learner's return, as in Dopamine. Unlike there, the stack of frames is "
                    "not emptied, so that the log keeps whole games."
                )
        elif name == f"{SAMPLER}.seed":
            self._skip(binding, "all random numbers follow from Runner.seed")
        elif name == f"{SAMPLER}.max_capacity":
            self._skip(binding, "the priorities follow the replay's capacity")
        elif name == "create_runner.schedule" and self._in_lab and self._method:
            self._skip(binding, "Dopamine's offline lab never read it, and always evaluated")
        elif name == "create_runner.schedule" and value == "continuous_train":
            self._train_only = binding
        elif name == "create_runner.schedule" and value == "continuous_train_and_eval":
            self._train_only = None
        elif name != "create_agent.agent_name":
            raise binding.error(f"{binding.name} = {value!r} is not supported.{suggest(name, RENAMED)}")

    def _add_agent(self, binding: Binding) -> None:
        parameter, value = binding.parameter.replace("min_q_weight", "minq_weight"), binding.value
        parts, method = PART_OF.get(self._family, {}), self._method
        networks = method.networks if method else OWN_NETWORKS.get(self._family, ())
        if parameter == "optimizer":
            self._select_optimizer(binding)
        elif method and parameter in method.parts:
            self._emit(binding, method.parts[parameter], value)
        elif method and parameter == "loss_type":
            self._skip(binding, f"{method.name} has a loss of its own")
        elif parameter in parts:
            if parameter == "minq_weight":
                self._name = "cql"
                if self._offline:
                    self._notes.append(
                        "CQL's published code kept the first 1% of each shard, whatever replay_capacity said. Here "
                        "the config decides, and the default is all of the data. For 1%, pass --subset=paper:1%."
                    )
            if parameter == "transform_strategy":
                self._name = "rem" if str(read_bare_word(value)).upper() == "STOCHASTIC" else "multi_head_dqn"
            self._emit(binding, f"{parts[parameter]}.{parameter}", value)
        elif parameter == "seed":
            if read_bare_word(value) is not None:
                self._emit(binding, "Runner.seed", value)
        elif parameter == "epsilon_fn" and _last_name(value) in _SCHEDULES:
            if not self._offline:
                self._emit(binding, "Agent.epsilon_schedule", _SCHEDULES[_last_name(value)])
        elif parameter == "network" and _last_name(value) in networks and not _is_known(value):
            return
        elif parameter in parameters("Agent") and parameter != "name":
            self._emit(binding, f"Agent.{parameter}", value)
        else:
            hint = suggest(
                parameter, [*parameters("Agent"), *(method.parts if method else parts), "optimizer"]
            )
            raise binding.error(f"{binding.name} is not supported.{hint}")

    def _add_suffix(self, binding: Binding) -> None:
        if (suffix := read_bare_word(binding.value)) is None:
            self._subsets.pop(0, None)
            return
        self._subsets[0] = dataclasses.replace(binding, value=f"million:{suffix}")
        if suffix == 0:
            self._notes.append(
                f"The old code took {binding.name} = 0 to mean every shard. Here it means shard 0, the first "
                "million rows. For every shard, drop the binding."
            )

    def _add_buffer(self, binding: Binding) -> None:
        value = binding.value
        unread = self._offline and "Fixed" not in short_selector(binding)
        if unread and (used := _OFFLINE_BUFFER_DEFAULTS.get(binding.parameter, value)) != value:
            self._notes.append(
                f"The old offline code never read {binding.name}, and used {used:,}"
                f"{', which is all of the data' * (binding.parameter != 'batch_size')}. Here {value} applies. "
                "To do as the old code did, drop the binding."
            )
        if binding.parameter == "batch_size":
            self._emit(binding, "Agent.batch_size", value)
        elif binding.parameter in ("gamma", "update_horizon"):
            self._skip(binding, "the agent's own setting applies, as it did in the old code")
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
        if key not in FLAVOURS:
            raise binding.error(f"{binding.name} = {value!r} is not supported. Use Adam or RMSProp.")
        self._flavour = FLAVOURS[key]
        if self._own_optimizer:
            self._notes.append(
                f"{binding.name} brings its own defaults, in place of the earlier "
                f"{', '.join(dict.fromkeys(self._own_optimizer))}. To keep one, bind it afterwards."
            )
            self._own_optimizer = []
        # First, so that the old optimiser's bindings win wherever they stand. An earlier choice is void.
        kept = [b for b in self._out if b.selector != "Optimizer"]
        self._out = [
            *(Binding("Optimizer", *item, binding.where) for item in self._flavour.defaults.items()),
            *kept,
        ]

    def finish(self) -> tuple[list[Binding], str, list[str]]:
        """Returns the bindings, the agent's name and the notes."""
        self._translate_optimizer()
        if self._method:
            self._finish_method(self._method)
        if subsets := [b for _, b in sorted(self._subsets.items()) if b.value != "all"]:
            if any(binding.name == "OfflineData.subset" for binding in self._out):
                raise subsets[0].error(
                    f"{subsets[0].name} and OfflineData.subset both choose a subset. Keep one."
                )
            self._emit(subsets[0], "OfflineData.subset", "+".join(binding.value for binding in subsets))
        if self._train_only:
            self._emit(self._train_only, "Runner.evaluation_steps", 0)
            self._notes.append("create_runner.schedule = 'continuous_train' switches evaluation off.")
        return self._out, self._name, self._notes

    def _finish_method(self, method: Method) -> None:
        """Adds the settings that the old class imposed, except those that were bound under our own names."""
        self._notes += filter(None, [method.note])
        for name, value, reason in overruled(method, self._out, self._offline):
            if name not in self._ours:
                if any(b.name == name and read_bare_word(b.value) != value for b in self._out):
                    self._notes.append(f"{name} is {value!r}: {reason}.")
                selector, _, parameter = name.partition(".")
                self._out.append(Binding(selector, parameter, value, method.classes[0]))

    def _translate_optimizer(self) -> None:
        pending, self._out = self._out, []
        names = [read_bare_word(b.value) for b in pending if b.name == "Optimizer.name"]
        default = PRESETS.get(self._name, CUSTOM).bindings.get("Optimizer.name", "rmsprop")
        optimizer = names[-1] if names else default
        usable = (
            [self._flavour]
            if self._flavour
            else [f for f in FLAVOURS.values() if f.defaults["name"] == optimizer]
        )
        for binding in pending:
            flavour = next((f for f in usable if f.selector == short_selector(binding)), None)
            if short_selector(binding) not in OPTIMIZER_SELECTORS:
                self._out.append(binding)
            elif flavour is None:
                self._skip(binding, "another optimiser is selected")
            elif binding.parameter in flavour.names:
                self._emit(binding, f"Optimizer.{flavour.names[binding.parameter]}", binding.value)
            else:
                raise binding.error(
                    f"{binding.name} is not supported.{suggest(binding.parameter, flavour.names)}"
                )
