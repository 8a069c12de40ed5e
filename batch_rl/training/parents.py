"""Checks a run's parents: the other runs that supply its weights, or fixed data for its online batches."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import batch_rl.agents
from batch_rl.agents.policy import Policy, Weights
from batch_rl.config.settings import Config
from batch_rl.console.wording import on_or_off
from batch_rl.errors import UserError
from batch_rl.replay.selection import SelectedData, select_data
from batch_rl.runs.policies import SavedPolicy, load_policy
from batch_rl.runs.saved import named_leaves
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.storage.layout import RunFolder, numbered_files
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, differences
from batch_rl.storage.provenance import FirstWeights, Player
from batch_rl.system.arrays import Array

# What must agree for frames and actions to mean the same. Sticky actions and time limits may differ.
_COMPARED = ("observation_shape", "observation_dtype", "stack_size", "frame_skip", "action_names")


def first_weights(
    given: PathLike | None, begun: Manifest | None, policy: Policy, config: Config
) -> tuple[FirstWeights | None, list[str]]:
    """Returns the record of the weights that a run begins from, if it has any, and notes on them.

    `given` is its --init_checkpoint_dir. A run that has `begun` keeps what it recorded.
    """
    recorded = begun.parent(FirstWeights) if begun else None
    if not given:
        return recorded, []
    # A manifest that was rebuilt from the other files does not know how its run began.
    if not (begun and (begun.data_runs if begun.offline else begun.platforms)):
        saved = load_policy(given)
        first = FirstWeights(
            path=str(saved.path), checksum=saved.checksum, iteration=saved.iteration, offline=saved.offline
        )
        # An offline agent may carry its weights over to another game, if the frames and actions agree.
        return first, check_policy(saved, policy, config, any_game=config.offline)
    if recorded and could_hold(given, recorded, recorded.path):
        return recorded, []
    began = f"the weights then in {full_path(recorded.path)}" if recorded else "fresh weights"
    raise UserError(
        f"This run began from {began}, not from those in {full_path(given)}. "
        "Drop --init_checkpoint_dir to resume it, or use another base_dir."
    )


def load_first_weights(recorded: FirstWeights, given: PathLike | None, policy: Policy) -> Weights:
    """Reads the weights from where they were recorded, or from `given` if they have moved."""
    path = recorded.path if full_path(recorded.path).exists() else given or recorded.path
    saved = load_policy(path, recorded.iteration)
    if recorded.checksum not in (None, saved.checksum):
        raise UserError(f"{saved.path} no longer has the weights that this run began from. Restore it.")
    return saved.weights(policy)


def could_hold(given: PathLike, parent: FirstWeights | Player, first_path: PathLike) -> bool:
    """Whether `given` could be where a run that resumes got its weights. They were at `first_path` then.

    The run goes on from its own checkpoints, so `given` may have moved, be gone, or have trained on since.
    """
    named, first = full_path(given), full_path(first_path)
    if not named.exists():
        return True
    if parent.checksum is None:
        return named == first or not first.exists()
    newest = _policy_at(named, None)
    run = newest.run if newest and newest.run and named.is_dir() else RunFolder(named)
    kept = dict(numbered_files(run.checkpoints) + numbered_files(run.policies))
    replaced = parent.iteration in range(max(kept, default=0)) and parent.iteration not in kept
    if replaced and first.is_relative_to(named):
        return True  # They were in a checkpoint of that run, which has gone on.
    candidates = (_policy_at(named, iteration) for iteration in (parent.iteration, None, *kept))
    return any(saved and saved.checksum == parent.checksum for saved in candidates)


def _policy_at(path: Path, iteration: int | None) -> SavedPolicy | None:
    try:
        return load_policy(path, iteration)
    except UserError:
        return None


def data_to_mix_in(
    config: Config, spec: EnvironmentSpec, replay_dirs: Sequence[PathLike], folder: RunFolder | None
) -> SelectedData | None:
    """Opens the fixed data that an online run mixes into its batches. Returns None if it has none."""
    agent = config.agent
    if not (replay_dirs or agent.offline_share):
        return None
    if not replay_dirs:
        raise UserError(f"Agent.offline_share is {agent.offline_share}, so name the data with --replay_dir.")
    if not agent.offline_share:
        raise UserError(
            "An online run with --replay_dir must say how much of each batch to draw from that data, as in "
            "--gin_bindings=Agent.offline_share=0.5. To learn from it alone, use batch-rl train-offline."
        )
    selected = select_data(config, replay_dirs, folder)
    theirs, lines = selected.data.environment, selected.lines
    check_environment("The data", theirs, spec)
    lines.insert(0, f"Each batch has {agent.offline_rows} of its {agent.batch_size} transitions from:")
    if theirs.sticky_probability != spec.sticky_probability:
        lines.append(
            f"Note: The data has sticky actions {on_or_off(theirs.sticky_probability)}, and this run has them "
            f"{on_or_off(spec.sticky_probability)}."
        )
    if config.environment.terminal_on_life_loss:
        lines.append(
            "Note: A lost life ends the return only in the run's own steps. The data does not record it."
        )
    return selected


def check_environment(what: str, theirs: EnvironmentSpec, ours: EnvironmentSpec) -> None:
    if theirs.game != ours.game:
        is_atari = theirs.kind == ours.kind == "atari"
        fix = f"Pass --game={theirs.game}" if is_atari else "Use a config for that game"
        raise UserError(
            f"{what} is of {theirs.game}, and this run plays {ours.game}. {fix}, or name another."
        )
    old, new = ({name: getattr(spec, name) for name in _COMPARED} for spec in (theirs, ours))
    if changed := differences(old, new):
        raise UserError(
            f"{what} has other frames or actions than this run ({'; '.join(changed)}). Bind the Environment that it "
            "was made with, or name another."
        )


def check_policy(saved: SavedPolicy, policy: Policy, config: Config, *, any_game: bool = False) -> list[str]:
    """Refuses weights that are not this network's, or that would mean something else in it. Returns any notes."""
    what, spec = f"The policy {saved.path}", saved.environment
    game = policy.spec.game if any_game else spec.game
    check_environment(what, dataclasses.replace(spec, game=game), policy.spec)
    notes = [f"{what} was trained on another game, {spec.game}."] if spec.game != policy.spec.game else []
    wanted = named_leaves("weights", policy.weight_shapes())
    if changed := differences(_shapes(saved.saved.arrays), _shapes(wanted)):
        name = saved.settings.get("Agent.name", "").strip("'")
        lacks_torso = "Agent.torso" in config.bindings and "Agent.torso" not in saved.settings
        torso = " It has Agent.torso = None." if lacks_torso else ""
        raise UserError(
            f"{what} is of a {name} agent, whose network differs from this {config.agent.name} agent's "
            f"({'; '.join(changed[:2])}). Use the gin files that it was trained with.{torso}"
        )
    return [*notes, *_check_meaning(saved, config)]


def _shapes(weights: Mapping[str, Array]) -> dict[str, list[int]]:
    return {k.removeprefix("weights/").removeprefix("params/"): list(v.shape) for k, v in weights.items()}


def _check_meaning(saved: SavedPolicy, config: Config) -> list[str]:
    """Refuses weights that have the right shapes but another meaning, such as those of another `vmax`."""
    sides = saved.settings, config.bindings
    theirs, ours = (side["Agent.network"].lstrip("@") for side in sides)
    # Two changes of network are allowed. Behaviour cloning's logits rank the actions as DQN's values would,
    # and the meaning of a user's own network cannot be checked.
    shipped = {theirs, ours} <= {*batch_rl.agents.__all__}
    allowed = (theirs, ours) == ("BCNetwork", "DQNNetwork") or not shipped
    compared = ["NatureTorso.motion_gain"]
    if theirs == ours:
        compared.append(f"{ours}.vmax")
    elif not allowed:
        compared.append("Agent.network")
    for name in compared:
        if (values := [side.get(name, "None") for side in sides])[0] != values[1]:
            raise UserError(
                f"{saved.path} was trained with {name} = {values[0]}, and this run has {values[1]}, so its "
                "weights would mean something else. Bind the same value."
            )
    return [] if theirs == ours else [f"The policy's weights are a {theirs}'s, and are now used in a {ours}."]
