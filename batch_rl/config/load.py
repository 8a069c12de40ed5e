"""From gin files, bindings and flags to a checked `Config`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from batch_rl.config._build import build_config
from batch_rl.config._catalog import checked_value, our_name, unregister_hidden_parts
from batch_rl.config._checks import check_offline, check_online
from batch_rl.config._macros import expand_macros, unused_macro_note, with_constant
from batch_rl.config._own_code import run_imports
from batch_rl.config._presets import agent_spelling, bound_agent, check_agent_flag, check_name, preset_of
from batch_rl.config._statements import ARGUMENTS, SAVED, SHIPPED, Binding, last_value, read_statements
from batch_rl.config.dopamine.names import has_old_names, without_old_imports
from batch_rl.config.dopamine.translation import translate
from batch_rl.config.settings import Config, Given
from batch_rl.envs.games import parse_game, settle_frame_skip, settle_sticky
from batch_rl.envs.gym import id_modules
from batch_rl.storage.layout import RunFolder
from batch_rl.usercode.trust import ImportGuard, remember_as_own

LAUNCHES = ".launches"  # The folder in which the launcher keeps its copies of a config.


def load_config(
    files: Sequence[str] = (),
    bindings: Sequence[str] = (),
    *,
    offline: bool = False,
    agent_name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    text: str = "",
    guard: ImportGuard | None = None,
    trust: bool = False,
) -> Config:
    """Reads `text`, the files and the bindings, in that order, and returns the checked `Config`.

    Gin's global state is left as it was: see `Config.activated`.

    Args:
        files: the paths of gin files.
        bindings: gin statements, such as "Runner.num_iterations = 10".
        offline: whether the run learns only from fixed data.
        agent_name: the `--agent_name` flag. It must agree with any `Agent.name` that is bound.
        overrides: values by parameter, such as {"Runner.seed": 1}. They win over all else, unless they are
            None.
        text: a saved config, such as a run's `config.gin`.
        guard: the folders that `text` came from, and whether code in them may run.
        trust: whether code may run from a run folder that holds one of the gin files.

    Example:
        config = load_config(["configs/dqn.gin"], overrides=shorthands(game="Pong", seed=1))
    """
    statements = read_statements(files, bindings, text)
    written, unused_macros = expand_macros(statements.bindings)
    folders = {file.parent for file in statements.files}
    if runs := [folder for folder in folders if RunFolder(folder).looks_like_a_run()]:
        guard = ImportGuard(runs, trust)
    imports = without_old_imports(statements.imports)
    run_imports(imports, guard)
    unregister_hidden_parts()
    written = list(map(with_constant, written))

    if imports != statements.imports or has_old_names(written, agent_name):
        bound, name, preset, notes = translate(written, agent_name, offline)
    else:
        flag = agent_name and agent_spelling(agent_name)
        name = bound_agent(written) or flag or "dqn"
        check_agent_flag(flag, name)
        bound, preset, notes = written, preset_of(name), []
    arguments = [Binding(key, v, ARGUMENTS) for key, v in (overrides or {}).items() if v is not None]
    notes += [*map(unused_macro_note, unused_macros), *_replaced_subset_note(bound, arguments)]

    bound = [*bound, *arguments]
    ours = [b.rewritten(_short_name(b), b.value) for b in bound if our_name(b.selector)]
    values = {binding.name: checked_value(binding) for binding in ours}
    users = {b.name: b.rewritten(b.name, b.plain_value) for b in bound if not our_name(b.selector)}
    values |= _implied_by_game(values)
    notes += [*check_name(name, values), *_one_head_note({**preset, **values})]
    if guard and not offline:
        gym_modules = id_modules(values.get("Environment.gym_id"))
        run_imports(dict.fromkeys(gym_modules, "Environment.gym_id"), guard)

    given = Given(
        name=name,
        offline=offline,
        preset=preset,
        values=values,
        users=list(users.values()),
        places={_short_name(binding): binding.where for binding in bound},
        deliberate=_deliberate([*written, *arguments], runs),
        imports=tuple(imports),
        guard=guard,
        notes=tuple(dict.fromkeys(notes)),
    )
    config = build_config(given)
    (check_offline if offline else check_online)(config)
    if not guard:
        remember_as_own(source.path for source in config.sources.values())
    return config


def shorthands(
    *,
    game: str | None = None,
    seed: int | None = None,
    sticky_actions: bool | None = None,
    subset: str | None = None,
) -> dict[str, Any]:
    """Returns the `overrides` for `load_config` that flags such as `--game` and `--seed` stand for."""
    return {
        "Environment.game_name": game,
        "Environment.sticky_actions": sticky_actions,
        "Runner.seed": seed,
        "OfflineData.subset": subset,
    }


def _replaced_subset_note(bindings: Sequence[Binding], arguments: Sequence[Binding]) -> list[str]:
    bound, flag = (last_value(side, "OfflineData.subset") for side in (bindings, arguments))
    if not flag or bound in (None, "all", flag):
        return []
    return [f"--subset replaces the config's subset, {bound}. For both, pass --subset={bound}+{flag}."]


def _one_head_note(chosen: Mapping[str, Any]) -> list[str]:
    """The 2019 code's default is one head, so a config written for it can get plain DQN by accident."""
    if chosen.get("MultiHeadNetwork.num_heads") == 1 and repr(chosen.get("Agent.loss")) == "@multi_head_loss":
        return ["With one head, this agent is plain DQN. REM and the ensemble have num_heads = 200."]
    return []


def _implied_by_game(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the game's own spelling, and the settings that a Gym id such as PongNoFrameskip-v4 stands for."""
    if (typed := values.get("Environment.game_name")) is None:
        return {}
    implied = {
        "Environment.game_name": parse_game(typed).name,
        "Environment.sticky_actions": settle_sticky(typed, values.get("Environment.sticky_actions")),
        "Environment.frame_skip": settle_frame_skip(typed, values.get("Environment.frame_skip")),
    }
    return {key: value for key, value in implied.items() if value is not None}


def _deliberate(bindings: Sequence[Binding], runs: Sequence[Path]) -> frozenset[str]:
    """Returns the names that the user has bound, and not only a file that batch_rl ships or wrote."""

    def by_the_user(binding: Binding) -> bool:
        if not (file := binding.file):
            return binding.where != SAVED
        saved = file.parent.name == LAUNCHES or file in (RunFolder(run).config for run in runs)
        return not (saved or file.is_relative_to(SHIPPED))

    last = {_short_name(binding): binding for binding in bindings}
    return frozenset(name for name, binding in last.items() if by_the_user(binding))


def _short_name(binding: Binding) -> str:
    return f"{our_name(binding.selector) or binding.selector}.{binding.parameter}"
