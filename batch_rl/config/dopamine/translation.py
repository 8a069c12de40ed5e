"""Rewrites the old bindings as ours. Each is honoured, reported as not applying, or refused by name."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from batch_rl.config._catalog import our_name, own_configurable, parameters
from batch_rl.config._presets import bound_agent, preset_of
from batch_rl.config._statements import SAVED, Binding, Macro, Reference, last_value
from batch_rl.config.dopamine import names
from batch_rl.config.dopamine._agents import choose_agent, ignored_requests, imposed_settings
from batch_rl.config.dopamine._optimizers import translate_optimizer
from batch_rl.config.dopamine.names import AGENT_CLASS, BUFFER, FIXED, IGNORED, RUNNER, is_old, short_name
from batch_rl.errors import suggest

_OFFLINE_BUFFER_DEFAULTS = {"replay_capacity": 1_000_000, "batch_size": 32}
_SCHEDULES = {"linearly_decaying_epsilon": None, "identity_epsilon": "constant"}


class Translation(NamedTuple):
    bindings: list[Binding]
    agent_name: str
    preset: dict[str, Any]
    notes: list[str]


def translate(bindings: Sequence[Binding], agent_flag: str | None, offline: bool) -> Translation:
    """Chooses the agent, and rewrites old bindings. Bindings of our names, and of the user's, pass through."""
    for pattern, reason in names.NOT_HERE.items():
        if found := next((b for b in bindings if re.fullmatch(pattern, b.owner)), None):
            raise found.error(f"{found.name} is not supported: {reason}.")
    return _Translator(bindings, agent_flag, offline).run()


class _Translator:
    def __init__(self, written: Sequence[Binding], agent_flag: str | None, offline: bool):
        self._written, self._flag, self._offline = written, agent_flag, offline
        self._name, self._agent = choose_agent(written, agent_flag, offline)
        self._out: list[Binding] = []
        self._notes: list[str] = []
        self._in_lab = False  # Whether the file is from Dopamine's offline lab.
        self._train_only: Binding | None = None
        # The two old ways to take a subset, with our spelling of it as their values.
        self._shard: Binding | None = None
        self._share: Binding | None = None

    def run(self) -> Translation:
        written, label = self._written, bound_agent(self._written)
        if any(binding.file and is_old(binding) for binding in written):
            self._out.append(Binding("Runner.eval_noop_max", 0, SAVED))  # The old code had no no-op starts.
        # A config of ours keeps our defaults. A method's config counts as ours if it names the network or loss.
        marks = ("Agent.network", "Agent.loss") if self._agent.is_method and label else ("Agent.name",)
        if not any(binding.name in marks for binding in written):
            self._add_class_defaults()
        for binding in written:
            self._add(binding)
        preset = preset_of(self._name)
        optimizer = preset.get("Optimizer.name", "rmsprop")
        self._out = translate_optimizer(self._out, written, optimizer, self._notes)
        self._add_imposed()
        self._add_subset()
        if self._train_only:
            self._emit(self._train_only, "Runner.evaluation_steps", 0)
            self._notes.append("create_runner.schedule = 'continuous_train' switches evaluation off.")
        self._notes += ignored_requests(written, self._flag, self._name, self._agent)
        name = "rainbow" if self._is_rainbow() and not label else self._name
        return Translation(self._out, name, preset, self._notes)

    def _is_rainbow(self) -> bool:
        """Dopamine has one class for C51 and Rainbow, which differ in their settings."""
        prioritized = last_value(self._out, "Agent.replay_scheme") == "prioritized"
        return self._name == "c51" and prioritized and last_value(self._out, "Agent.update_horizon", 1) != 1

    def _emit(self, origin: Binding, name: str, value: Any) -> None:
        self._out.append(origin.rewritten(name, value))

    def _add_class_defaults(self) -> None:
        """In a file written for an old class, what is not bound has that class's default."""
        agent = self._agent
        lab = [b for b in self._written if b.owner.startswith(("JaxFixed", "OfflineJax"))]
        if lab and self._offline:  # Dopamine's offline agents count their periods in updates.
            self._emit(lab[0], "Agent.update_period", 1)
            self._in_lab = True
        if not (first := next((b for b in self._written if agent.takes(b, self._offline)), None)):
            return
        if "Jax" in first.owner:
            self._emit(first, f"{first.selector}.optimizer", "adam")
            if agent.name == "dqn":
                self._emit(first, "dqn_loss.loss_type", "mse")
        for name, value in (agent.defaults | ({} if self._offline else agent.online_defaults)).items():
            self._emit(first, name, value)

    def _add(self, binding: Binding) -> None:
        owner, parameter = binding.owner, binding.parameter
        if not is_old(binding):
            self._out.append(binding)
        elif "/" in binding.selector:
            raise binding.error(f"{binding.name} has a scope, which batch_rl's own settings do not take.")
        elif reason := self._why_ignored(binding):
            self._notes.append(names.ignored(binding, reason))
        elif parameter in FIXED:
            if (_last_name(binding.value) or binding.plain_value) != FIXED[parameter]:
                raise binding.error(f"{binding.name} is not supported, except as {FIXED[parameter]}.")
        elif parameter == "stack_size" or (RUNNER.fullmatch(owner) and parameter in names.RUNNER_ENVIRONMENT):
            self._emit(binding, f"Environment.{parameter}", binding.value)
        elif parameter == "replay_suffix" and self._offline:
            self._add_suffix(binding)
        elif AGENT_CLASS.fullmatch(owner):
            self._add_agent(binding)
        elif BUFFER.fullmatch(owner):
            self._add_buffer(binding)
        elif RUNNER.fullmatch(owner):
            self._emit(binding, f"Runner.{parameter}", binding.value)
        elif owner in names.OPTIMIZERS:
            self._out.append(binding)  # Its meaning depends on which optimiser is chosen in the end.
        else:
            self._add_function(binding)

    def _why_ignored(self, binding: Binding) -> str | None:
        """Returns the reason why an old binding changes nothing in this run, or None if it counts."""
        kind, agent = "offline" if self._offline else "online", self._agent
        is_agent = AGENT_CLASS.fullmatch(binding.owner)
        if is_agent and not agent.takes(binding, self._offline):
            return f"this run's agent is the {kind} {self._name}"
        if not names.suits_run(binding, self._offline):
            return f"this run is {kind}"
        if is_agent and agent.is_method and binding.parameter == "loss_type":
            return f"{agent.name} has a loss of its own"
        if BUFFER.fullmatch(binding.owner) and binding.parameter in ("gamma", "update_horizon"):
            return "the agent's own setting applies, as it did in the old code"
        if short_name(binding) == "create_runner.schedule" and self._in_lab and agent.is_method:
            return "Dopamine's offline lab never read it, and always evaluated"
        return IGNORED.get(short_name(binding)) or IGNORED.get(binding.parameter)

    def _add_function(self, binding: Binding) -> None:
        name, value = short_name(binding), binding.plain_value
        if name in names.ENVIRONMENT:
            self._emit(binding, f"Environment.{binding.parameter}", binding.value)
            if binding.parameter == "terminal_on_life_loss" and value and not self._offline:
                self._notes.append(
                    "A lost life ends the learner's return, as in Dopamine. Unlike there, the stack of frames is "
                    "not emptied, so that the log keeps whole games."
                )
        elif name == "create_runner.schedule" and value in ("continuous_train", "continuous_train_and_eval"):
            self._train_only = binding if value == "continuous_train" else None
        elif name != "create_agent.agent_name":
            hint = suggest(name, names.ENVIRONMENT)
            raise binding.error(f"{binding.name} = {value!r} is not supported.{hint}")

    def _add_agent(self, binding: Binding) -> None:
        parameter, value = binding.parameter.replace("min_q_weight", "minq_weight"), binding.value
        agent = self._agent
        if parameter == "optimizer":
            self._out.append(binding)  # For `translate_optimizer`.
        elif parameter in agent.renamed:
            self._emit(binding, agent.renamed[parameter], value)
            self._choose_variant(parameter, binding.plain_value)
        elif parameter == "seed":
            if binding.plain_value is not None:
                self._emit(binding, "Runner.seed", value)
        elif parameter == "epsilon_fn" and _last_name(value) in _SCHEDULES:
            if not self._offline:
                self._emit(binding, "Agent.epsilon_schedule", _SCHEDULES[_last_name(value)])
        elif parameter == "network" and _last_name(value) in agent.networks and not _is_known(value):
            return
        elif parameter in parameters("Agent") and parameter != "name":
            self._emit(binding, f"Agent.{parameter}", value)
        else:
            hint = suggest(parameter, [*parameters("Agent"), *agent.renamed, "optimizer"])
            raise binding.error(f"{binding.name} is not supported.{hint}")

    def _choose_variant(self, parameter: str, value: Any) -> None:
        """The old code has one class for QR-DQN and CQL, and one for the ensemble and REM."""
        if parameter == "transform_strategy":
            self._name = "rem" if str(value).upper() == "STOCHASTIC" else "multi_head_dqn"
        elif parameter == "minq_weight":
            self._name = "cql"
            if self._offline:
                self._notes.append(
                    "CQL's published code kept the first 1% of each shard, whatever replay_capacity said. Here "
                    "the config decides, and the default is all of the data. For 1%, pass --subset=paper:1%."
                )

    def _add_suffix(self, binding: Binding) -> None:
        suffix = binding.plain_value
        self._shard = None if suffix is None else binding.rewritten(binding.name, f"million:{suffix}")
        if suffix == 0:
            self._notes.append(
                f"The old code took {binding.name} = 0 to mean every shard. Here it means shard 0, the first "
                "million rows. For every shard, drop the binding."
            )

    def _add_buffer(self, binding: Binding) -> None:
        parameter, value = binding.parameter, binding.value
        unread = self._offline and "Fixed" not in binding.owner
        if unread and (used := _OFFLINE_BUFFER_DEFAULTS.get(parameter, value)) != value:
            meaning = "" if parameter == "batch_size" else ", which is all of the data"
            self._notes.append(
                f"The old offline code never read {binding.name}, and used {used:,}{meaning}. Here {value} applies. "
                "To do as the old code did, drop the binding."
            )
        if parameter == "batch_size":
            self._emit(binding, "Agent.batch_size", value)
        elif parameter not in ("replay_capacity", "max_capacity"):
            hint = suggest(parameter, ["batch_size", "replay_capacity"])
            raise binding.error(f"{binding.name} is not supported.{hint}")
        elif not self._offline:
            self._emit(binding, "Agent.replay_capacity", value)
        elif type(value) not in (int, float) or value < 1:
            raise binding.error(f"{binding.name} must be a whole number of at least 1, not {value!r}.")
        else:  # The old buffer kept the first rows of each million-row shard.
            share = binding.rewritten(binding.name, f"paper:{value / 10_000:.6g}%")
            self._share = share if value < 1_000_000 else None

    def _add_subset(self) -> None:
        if not (subsets := [binding for binding in (self._shard, self._share) if binding]):
            return
        first = subsets[0]
        if any(binding.name == "OfflineData.subset" for binding in self._out):
            raise first.error(f"{first.name} and OfflineData.subset both choose a subset. Keep one.")
        self._emit(first, "OfflineData.subset", "+".join(binding.value for binding in subsets))

    def _add_imposed(self) -> None:
        """Adds the settings that the old class imposed, except those that are bound under our own names."""
        if self._agent.note:
            self._notes.append(self._agent.note)
        noisy_online = last_value(self._out, "FullRainbowNetwork.noisy", True) and not self._offline
        for name, value, reason in imposed_settings(self._agent, noisy_online):
            if not any(binding.name == name for binding in self._written):
                if any(b.name == name and b.plain_value != value for b in self._out):
                    self._notes.append(f"{name} is {value!r}: {reason}.")
                self._out.append(Binding(name, value, self._agent.classes[0]))


def _last_name(value: Any) -> str:
    """Returns the last part of `@module.name` or `%module.name`."""
    return re.split(r"[.@%]", repr(value))[-1] if isinstance(value, Reference | Macro) else ""


def _is_known(network: Reference) -> bool:
    """Whether a network's name is ours or the user's, and not only the old code's."""
    own = own_configurable(network.name)
    return bool(our_name(network.name) or (own and not own.__module__.startswith("dopamine")))
