"""Translates the old choice of an optimiser, and the bindings of its parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from batch_rl.config._statements import Binding, Reference, last_value
from batch_rl.config.dopamine.names import AGENT_CLASS, OPTIMIZERS, ignored
from batch_rl.errors import suggest


class _OldOptimizer(NamedTuple):
    owner: str  # The class or function whose parameters are bound.
    renamed: dict[str, str]  # Their names here.
    defaults: dict[str, Any]


_JAX_NAMES = {name: name for name in ("learning_rate", "eps", "beta1", "beta2", "centered")}
_JAX_DEFAULTS = {"learning_rate": 6.25e-5, "eps": 1.5e-4}
_CHOICES = {
    "AdamOptimizer": _OldOptimizer(
        "AdamOptimizer",
        {"learning_rate": "learning_rate", "epsilon": "eps", "beta1": "beta1", "beta2": "beta2"},
        {"name": "adam", "learning_rate": 1e-3, "eps": 1e-8},
    ),
    "RMSPropOptimizer": _OldOptimizer(
        "RMSPropOptimizer",
        {"epsilon": "eps", **{name: name for name in ("learning_rate", "decay", "momentum", "centered")}},
        {"name": "rmsprop", "learning_rate": 1e-3, "eps": 1e-10, "decay": 0.9, "centered": False},
    ),
    "adam": _OldOptimizer("create_optimizer", _JAX_NAMES, {"name": "adam", **_JAX_DEFAULTS}),
    "rmsprop": _OldOptimizer(
        "create_optimizer",
        {**_JAX_NAMES, "beta2": "decay"},
        {"name": "rmsprop", **_JAX_DEFAULTS, "decay": 0.999, "centered": False, "initial_scale": 0.0},
    ),
}


def translate_optimizer(
    bindings: Sequence[Binding], written: Sequence[Binding], default: str, notes: list[str]
) -> list[Binding]:
    """Rewrites an agent's `optimizer` and the old optimisers' parameters, and adds to `notes`.

    `written` are the config's own bindings, and `default` is the name of our optimiser if nothing chooses one.
    """
    kept: list[Binding] = []
    chosen = None
    for binding in bindings:
        if binding.parameter != "optimizer" or not AGENT_CLASS.fullmatch(binding.owner):
            kept.append(binding)
            continue
        chosen = _chosen_by(binding)
        if void := dict.fromkeys(b.name for b in kept if b.selector == "Optimizer" and b in written):
            notes.append(
                f"{binding.name} brings its own defaults, in place of the earlier {', '.join(void)}. To keep one, "
                "bind it afterwards."
            )
        # The defaults come first, so that the old optimiser's bindings win wherever they stand.
        defaults = [binding.rewritten(f"Optimizer.{key}", value) for key, value in chosen.defaults.items()]
        kept = defaults + [b for b in kept if b.selector != "Optimizer"]

    name = last_value(kept, "Optimizer.name", default)
    usable = [chosen] if chosen else [old for old in _CHOICES.values() if old.defaults["name"] == name]
    renamed = {old.owner: old.renamed for old in usable}
    translated = []
    for binding in kept:
        if binding.owner not in OPTIMIZERS:
            translated.append(binding)
        elif (names := renamed.get(binding.owner)) is None:
            notes.append(ignored(binding, "another optimiser is selected"))
        elif binding.parameter in names:
            translated.append(binding.rewritten(f"Optimizer.{names[binding.parameter]}", binding.value))
        else:
            raise binding.error(f"{binding.name} is not supported.{suggest(binding.parameter, names)}")
    return translated


def _chosen_by(binding: Binding) -> _OldOptimizer:
    value = binding.plain_value
    key = value.name.rpartition(".")[2] if isinstance(value, Reference) else str(value)
    if key not in _CHOICES:
        raise binding.error(f"{binding.name} = {value!r} is not supported. Use Adam or RMSProp.")
    return _CHOICES[key]
