"""Builds the `EnvironmentSpec` that a config describes."""

import dataclasses
from typing import Any

from batch_rl.config.settings import ATARI_OPTIONS, Config, Environment
from batch_rl.console.wording import on_or_off
from batch_rl.envs.atari import STICKY_PROBABILITY, atari_environment, rom_warning
from batch_rl.envs.gym import gym_environment
from batch_rl.envs.options import with_sticky_actions
from batch_rl.errors import UserError
from batch_rl.storage.manifest import NUM_ALE_ACTIONS, EnvironmentSpec, spec_options

_MAX_EPISODE_STEPS = 27_000


def online_environment(config: Config) -> EnvironmentSpec:
    return described_environment(config.environment, config.runner.max_steps_per_episode)


def described_environment(settings: Environment, max_episode_steps: int | None) -> EnvironmentSpec:
    limit = max_episode_steps or _MAX_EPISODE_STEPS
    options = {name: value for name, value in dataclasses.asdict(settings).items() if value is not None}
    if settings.gym_id is None:
        del options["terminal_on_life_loss"]  # This affects only the learner's returns, and not the game.
        return atari_environment(options.pop("game_name"), max_episode_steps=limit, **options)
    for name in ("sticky_actions", "frame_skip", "screen_size", "terminal_on_life_loss", *ATARI_OPTIONS):
        if options.get(name):
            raise UserError(
                f"Environment.{name} applies only to Atari games, and {settings.gym_id} is not one."
            )
    return gym_environment(settings.gym_id, settings.stack_size or 1, limit)


def offline_environment(config: Config, data: EnvironmentSpec) -> tuple[EnvironmentSpec, list[str]]:
    """Returns the environment in which to evaluate an agent trained on `data`, and notes on how the two differ."""
    settings = config.environment
    facts = {
        "game": (settings.game_name or settings.gym_id, data.game),
        "frame_skip": (settings.frame_skip, data.frame_skip),
        "screen_size": (settings.screen_size, next(iter(data.observation_shape), None)),
        "stack_size": (settings.stack_size, data.stack_size),
        # Many games' minimal set has all 18, and so suits either value.
        "full_action_space": (settings.full_action_space or None, data.num_actions == NUM_ALE_ACTIONS),
    }
    for name, (bound, actual) in facts.items():
        if bound not in (None, actual):
            raise UserError(
                f"The config binds the {name} {bound}, but the dataset's is {actual}. Remove that binding"
                + (f", or pass --game={actual}." if name == "game" and data.kind == "atari" else ".")
            )
    spec = with_sticky_actions(data, settings.sticky_actions)
    notes = [warning] if config.runner.evaluation_steps and (warning := rom_warning(data)) else []
    if spec != data:
        notes.append(
            f"Evaluating with sticky actions {on_or_off(spec.sticky_probability)}, as bound; "
            f"the data's are {on_or_off(data.sticky_probability)}."
        )
    if changes := _evaluation_options(settings, spec):
        spec = dataclasses.replace(spec, **changes)
        notes.append(f"Evaluating with {', '.join(f'{k} {v}' for k, v in changes.items())}, unlike the data.")
    limit = config.runner.max_steps_per_episode or data.max_episode_steps
    return dataclasses.replace(spec, max_episode_steps=limit), notes


def _evaluation_options(settings: Environment, data: EnvironmentSpec) -> dict[str, Any]:
    """Returns the bound Atari options that differ from the data's, after checking that the game accepts them."""
    bound = {name: getattr(settings, name) for name in ATARI_OPTIONS if name != "full_action_space"}
    changes = {name: value for name, value in bound.items() if value not in (None, getattr(data, name))}
    if changes and data.kind != "atari":
        raise UserError(
            f"Environment.{next(iter(changes))} applies only to Atari games, and {data.game} is not one."
        )
    if changes:
        atari_environment(data.game, sticky_actions=settings.sticky_actions, **changes)
    return changes


def option_bindings(spec: EnvironmentSpec) -> dict[str, Any]:
    """Returns the `Environment` bindings for an Atari game's options that differ from the 2019 protocol's."""
    options = spec_options(spec)
    if spec.sticky_probability not in (0, STICKY_PROBABILITY):
        options["sticky_probability"] = spec.sticky_probability
    if spec.num_actions == NUM_ALE_ACTIONS and atari_environment(spec.game).num_actions < NUM_ALE_ACTIONS:
        options["full_action_space"] = True
    return {f"Environment.{name}": value for name, value in options.items()}
