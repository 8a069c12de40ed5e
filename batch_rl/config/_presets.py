"""The agents that `Agent.name` can choose, each as the defaults that it gives a config."""

from collections.abc import Container, Sequence
from typing import Any

from batch_rl.config._statements import SHIPPED, Binding, Reference
from batch_rl.errors import UserError, suggest


def _parts(network: str, loss: str) -> dict[str, Any]:
    parts = {"Agent.network": network, "Agent.loss": loss, "Agent.exploration": "epsilon_greedy"}
    return {key: Reference(name) for key, name in parts.items()}


def _adam(rate: float, eps: float, name: str = "adam") -> dict[str, Any]:
    return {"Optimizer.name": name, "Optimizer.learning_rate": rate, "Optimizer.eps": eps}


_DQN, _C51 = _parts("DQNNetwork", "dqn_loss"), _parts("CategoricalNetwork", "categorical_loss")
_DQN_ADAM, _QUANTILE_ADAM = _adam(6.25e-5, 1.5e-4), _adam(5e-5, 3.125e-4)
_MULTI_HEAD = _parts("MultiHeadNetwork", "multi_head_loss") | _QUANTILE_ADAM

PRESETS: dict[str, dict[str, Any]] = {
    "dqn": _DQN,
    "c51": _C51 | _adam(2.5e-4, 3.125e-4),
    "rainbow": _C51 | _DQN_ADAM | {"Agent.update_horizon": 3, "Agent.replay_scheme": "prioritized"},
    "quantile": _parts("QuantileNetwork", "quantile_loss") | _QUANTILE_ADAM,
    "cql": _parts("QuantileNetwork", "cql_loss") | _QUANTILE_ADAM,
    "multi_head_dqn": _MULTI_HEAD,
    "rem": _MULTI_HEAD | {"multi_head_loss.transform_strategy": "STOCHASTIC"},
    # BCQ's paper syncs its target every 8,000 updates, which is 32,000 steps.
    "bcq": _parts("BCQNetwork", "bcq_loss") | _DQN_ADAM | {"Agent.target_update_period": 32_000},
    "bc": _parts("BCNetwork", "bc_loss") | _DQN_ADAM,
    "pqn": {
        **_parts("PQNNetwork", "pqn_loss"),
        **_adam(2.5e-4, 1e-8, "radam"),
        "Optimizer.max_grad_norm": 10.0,
        "Agent.replay_scheme": "rollout",
        "Agent.batch_size": 128,
        "Agent.min_replay_history": 0,
    },
    "random": {"Agent.exploration": Reference("epsilon_greedy")},
}
_VARIANT_OF = {"rainbow": "c51", "cql": "quantile", "rem": "multi_head_dqn", "pqn": "dqn"}
_OTHER_PARTS = ("Agent.torso", "Agent.exploration", "Agent.augment", "Optimizer.factory")


def preset_of(name: str) -> dict[str, Any]:
    """Returns an agent's defaults. Any name without a preset starts from DQN with Adam."""
    return PRESETS.get(name, _DQN | _DQN_ADAM)


def family_of(name: str) -> str:
    """Returns the agent that this one is a variant of, which `--agent_name` may name too: "quantile" for "cql"."""
    return _VARIANT_OF.get(name, name if name in PRESETS else "dqn")


def agent_spelling(typed: Any) -> str:
    """Returns a shipped agent's name in lower case, and any other name as it was typed."""
    text = str(typed)
    return text.lower() if text.lower() in PRESETS else text


def bound_agent(bindings: Sequence[Binding]) -> str | None:
    """Returns the name that the last binding of `Agent.name` gives, if there is one."""
    names = [agent_spelling(binding.plain_value) for binding in bindings if binding.name == "Agent.name"]
    return names[-1] if names else None


def check_agent_flag(flag: str | None, name: str) -> None:
    """Refuses an `--agent_name` that is neither the config's agent nor that agent's family."""
    if flag and flag not in (name, family_of(name)):
        raise UserError(
            f"--agent_name={flag} contradicts the config, which selects {name}.{suggest(flag, [name])} "
            "Drop the flag, or pass that agent's gin file."
        )


def check_name(name: str, bound: Container[str]) -> list[str]:
    """Refuses a name without a preset if the config binds no part, or if it names an agent that needs a gin file.

    Returns a note if the agent gets DQN's network and loss, but its name resembles a shipped agent's.
    """
    if name in PRESETS or "Agent.network" in bound or "Agent.loss" in bound:
        return []
    files = _agent_files()
    if name.lower() in files and "Agent.exploration" not in bound:
        raise UserError(
            f"The agent {name} is a gin file, and not only a name. Pass --gin_files={files[name.lower()]}."
        )
    hint = suggest(name, [*PRESETS, *files])
    if not any(part in bound for part in _OTHER_PARTS):
        raise UserError(
            f"Unknown agent '{name}'.{hint} Use one of {', '.join(PRESETS)}, pass a config such as configs/iqn.gin, "
            "or bind Agent.loss, Agent.torso or Agent.network for an agent of your own."
        )
    return [f"The agent '{name}' has DQN's network and loss.{hint}"] if hint else []


def _agent_files() -> dict[str, str]:
    """Returns the shipped config of each agent that has one and no preset. An online config wins."""
    return {
        path.stem: f"configs/{path.relative_to(SHIPPED)}"
        for path in (*SHIPPED.glob("offline/*.gin"), *SHIPPED.glob("*.gin"))
        if path.stem not in PRESETS and f"Agent.name = {path.stem!r}" in path.read_text("utf-8")
    }
