"""The agents that `Agent.name` can choose, each as the defaults that it gives a config."""

from collections.abc import Container
from typing import Any, NamedTuple

from batch_rl.config._statements import Reference
from batch_rl.config._values import read_bare_word
from batch_rl.errors import UserError, suggest


class Preset(NamedTuple):
    """The defaults that an `Agent.name` selects."""

    family: str  # A second `--agent_name` that is accepted for this agent, such as "quantile" for "cql".
    bindings: dict[str, Any]  # Defaults that the config may override.


def _preset(family: str, network: str, loss: str, adam: tuple[float, float] | None, **more: Any) -> Preset:
    bindings = {"Agent.network": Reference(network), "Agent.loss": Reference(loss)}
    optimizer = (
        {"Optimizer.name": "adam", "Optimizer.learning_rate": adam[0], "Optimizer.eps": adam[1]}
        if adam
        else {}
    )
    return Preset(
        family, {**bindings, **optimizer, **{f"{loss}.{key}": value for key, value in more.items()}}
    )


_QUANTILE_ADAM = (5e-5, 3.125e-4)  # Learning rate and epsilon.
_DQN_ADAM = (6.25e-5, 1.5e-4)

PRESETS = {
    "dqn": _preset("dqn", "DQNNetwork", "dqn_loss", None),
    "c51": _preset("c51", "CategoricalNetwork", "categorical_loss", (2.5e-4, 3.125e-4)),
    "rainbow": _preset("c51", "CategoricalNetwork", "categorical_loss", _DQN_ADAM),
    "quantile": _preset("quantile", "QuantileNetwork", "quantile_loss", _QUANTILE_ADAM),
    "cql": _preset("quantile", "QuantileNetwork", "cql_loss", _QUANTILE_ADAM),
    "multi_head_dqn": _preset("multi_head_dqn", "MultiHeadNetwork", "multi_head_loss", _QUANTILE_ADAM),
    "rem": _preset(
        "multi_head_dqn",
        "MultiHeadNetwork",
        "multi_head_loss",
        _QUANTILE_ADAM,
        transform_strategy="STOCHASTIC",
    ),
    "bcq": _preset("bcq", "BCQNetwork", "bcq_loss", _DQN_ADAM),
    "bc": _preset("bc", "BCNetwork", "bc_loss", _DQN_ADAM),
    "pqn": _preset("dqn", "PQNNetwork", "pqn_loss", (2.5e-4, 1e-8)),
    "random": Preset("random", {}),
}
PRESETS["pqn"].bindings.update(
    {
        "Agent.replay_scheme": "rollout",
        "Agent.batch_size": 128,
        "Agent.min_replay_history": 0,
        "Optimizer.name": "radam",
        "Optimizer.max_grad_norm": 10.0,
    }
)
# BCQ's paper syncs its target every 8,000 updates, which is 32,000 steps.
PRESETS["bcq"].bindings["Agent.target_update_period"] = 32_000
PRESETS["rainbow"].bindings.update({"Agent.update_horizon": 3, "Agent.replay_scheme": "prioritized"})
# The defaults for an agent of the user's own, whose name is not in PRESETS.
CUSTOM = _preset("dqn", "DQNNetwork", "dqn_loss", _DQN_ADAM)
_METHOD_CONFIGS = {  # Agents that have a gin file in configs/ and no preset, with that file's name.
    "expert": "expert",
    "iqn": "iqn",
    "full_rainbow": "full_rainbow",
    "munchausen": "munchausen",
    "dr3": "offline/dr3",
}


def check_name(name: str, bound: Container[str]) -> list[str]:
    """Refuses a name without a preset if the config binds no part, or if it names a method that needs a gin file.

    Returns a note if the agent gets DQN's network and loss, but its name resembles a shipped agent's.
    """
    if name in PRESETS or "Agent.network" in bound or "Agent.loss" in bound:
        return []
    if (config := _METHOD_CONFIGS.get(name.lower())) and "Agent.exploration" not in bound:
        raise UserError(
            f"The agent {name} is a gin file, and not only a name. Pass --gin_files=configs/{config}.gin."
        )
    hint = suggest(name, [*PRESETS, *_METHOD_CONFIGS])
    if not any(
        part in bound for part in ("Agent.torso", "Agent.exploration", "Agent.augment", "Optimizer.factory")
    ):
        raise UserError(
            f"Unknown agent '{name}'.{hint} Use one of {', '.join(PRESETS)}, pass a config such as configs/iqn.gin, "
            "or bind Agent.loss, Agent.torso or Agent.network for an agent of your own."
        )
    return [f"The agent '{name}' has DQN's network and loss.{hint}"] if hint else []


def agent_spelling(typed: Any) -> str:
    """Returns a shipped agent's name in lower case, and any other name as it was typed."""
    text = str(read_bare_word(typed))
    return text.lower() if text.lower() in PRESETS else text


def check_agent_flag(flag: str | None, name: str) -> None:
    """Refuses an `--agent_name` that is neither the config's agent nor that agent's family."""
    if flag and flag not in (name, PRESETS.get(name, CUSTOM).family):
        raise UserError(
            f"--agent_name={flag} contradicts the config, which selects {name}.{suggest(flag, [name])} "
            "Drop the flag, or pass that agent's gin file."
        )
