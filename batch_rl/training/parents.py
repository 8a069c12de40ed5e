"""Handles a run's parents: the other runs that supply its first weights, or fixed data for its online batches."""

import dataclasses
from collections.abc import Sequence

import batch_rl.agents
from batch_rl.agents.policy import Policy, Weights
from batch_rl.config.settings import Config
from batch_rl.console.wording import on_or_off
from batch_rl.errors import UserError
from batch_rl.replay.selection import SelectedData, select_data
from batch_rl.runs.policies import SavedPolicy, load_policy
from batch_rl.runs.saved import named_leaves
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.storage.layout import RunFolder, run_of
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, differences
from batch_rl.storage.provenance import FirstWeights

# What must agree for frames and actions to mean the same. Sticky actions and time limits may differ.
_COMPARED = ("observation_shape", "observation_dtype", "stack_size", "frame_skip", "action_names")


class Parents:
    """Finds and checks a run's parents when it is built. A resumed run keeps the parents that it recorded."""

    def __init__(
        self, config: Config, policy: Policy, begun: Manifest | None, init_checkpoint_dir: PathLike | None
    ):
        self._config, self._policy, self._given = config, policy, init_checkpoint_dir
        self.first_weights = begun.parent(FirstWeights) if begun else None
        self.plan: list[str] = []
        self.notes: list[str] = []
        # A manifest that was rebuilt from the other files does not know how its run began.
        known = begun and (begun.data_runs if begun.offline else begun.platforms)
        if init_checkpoint_dir and known:
            self._check_same_weights(init_checkpoint_dir)
        elif init_checkpoint_dir:
            self._take_weights(load_policy(init_checkpoint_dir))
        if self.first_weights:
            self.plan.append(f"It begins from the weights in {self.first_weights.path}")

    def recorded_in(self, manifest: Manifest, data: SelectedData | None) -> Manifest:
        """Returns the run's manifest with its first weights and its fixed data."""
        parents = [*filter(None, [self.first_weights]), *(data.parents if data else ())]
        return dataclasses.replace(manifest, parents=tuple(parents), fixed_data=data.record if data else None)

    def weights(self) -> Weights:
        """Returns the weights that the run starts from, or None if it starts from fresh ones."""
        if not (recorded := self.first_weights):
            return None
        path = recorded.path if full_path(recorded.path).exists() else self._given or recorded.path
        saved = load_policy(path, recorded.iteration)
        if recorded.checksum not in (None, saved.checksum):
            raise UserError(f"{saved.path} no longer has the weights that this run began from. Restore it.")
        return saved.weights(self._policy)

    def _take_weights(self, saved: SavedPolicy) -> None:
        # An offline agent may carry its weights over to another game, if the frames and actions agree.
        self.notes += check_policy(saved, self._policy, self._config, any_game=self._config.offline)
        self.first_weights = FirstWeights(
            path=str(saved.path), checksum=saved.checksum, iteration=saved.iteration, offline=saved.offline
        )

    def _check_same_weights(self, given: PathLike) -> None:
        """On a resume, raises if `given` is known not to hold the weights that the run began from.

        The run continues from its own checkpoints, so `given` may be gone, or may have trained on since.
        """
        if not (recorded := self.first_weights):
            raise _began_otherwise("fresh weights", given)
        named, first = full_path(given), full_path(recorded.path)
        if not named.exists():
            return
        if recorded.checksum is None:
            same = named == first or not first.exists()
        elif not first.exists() and run_of(first) == RunFolder(named) and first.parent.name == "checkpoints":
            same = True  # That run has gone on, and replaced the checkpoint.
        else:
            try:
                same = load_policy(named, recorded.iteration).checksum == recorded.checksum
            except UserError:
                same = False
        if not same:
            raise _began_otherwise(f"the weights then in {first}", given)

    def take_data(
        self, replay_dirs: Sequence[PathLike] | None, folder: RunFolder | None
    ) -> SelectedData | None:
        """Opens the fixed data that an online run mixes into its batches. Returns None if it has none."""
        if not (replay_dirs or self._config.agent.offline_share):
            return None
        agent, spec = self._config.agent, self._policy.spec
        if not replay_dirs:
            raise UserError(
                f"Agent.offline_share is {agent.offline_share}, so name the data with --replay_dir."
            )
        if not agent.offline_share:
            raise UserError(
                "An online run with --replay_dir must say how much of each batch to draw from that data, as in "
                "--gin_bindings=Agent.offline_share=0.5. To learn from it alone, use batch-rl train-offline."
            )
        selected = select_data(self._config, replay_dirs, folder)
        theirs = selected.data.environment
        check_environment("The data", theirs, spec)
        self.plan += [
            f"Each batch has {agent.offline_rows} of its {agent.batch_size} transitions from:",
            *selected.lines,
        ]
        if theirs.sticky_probability != spec.sticky_probability:
            self.notes.append(
                f"The data has sticky actions {on_or_off(theirs.sticky_probability)}, and this run has them "
                f"{on_or_off(spec.sticky_probability)}."
            )
        if self._config.environment.terminal_on_life_loss:
            self.notes.append(
                "A lost life ends the return only in the run's own steps. The data does not record it."
            )
        return selected


def _began_otherwise(recorded: str, given: PathLike) -> UserError:
    return UserError(
        f"This run began from {recorded}, not from those in {full_path(given)}. "
        "Drop --init_checkpoint_dir to resume it, or use another base_dir."
    )


def check_environment(what: str, theirs: EnvironmentSpec, ours: EnvironmentSpec) -> None:
    if theirs.game != ours.game:
        fix = (
            f"Pass --game={theirs.game}"
            if theirs.kind == ours.kind == "atari"
            else "Use a config for that game"
        )
        raise UserError(
            f"{what} is of {theirs.game}, and this run plays {ours.game}. {fix}, or name another."
        )
    if changed := differences(
        *({name: getattr(spec, name) for name in _COMPARED} for spec in (theirs, ours))
    ):
        raise UserError(
            f"{what} has other frames or actions than this run ({'; '.join(changed)}). Bind the Environment that it "
            "was made with, or name another."
        )


def check_policy(saved: SavedPolicy, policy: Policy, config: Config, *, any_game: bool = False) -> list[str]:
    """Refuses weights that are not this network's, or that would mean something else in it. Returns any notes."""
    what, spec = f"The policy {saved.path}", saved.environment
    check_environment(
        what, dataclasses.replace(spec, game=policy.spec.game) if any_game else spec, policy.spec
    )
    notes = [f"{what} was trained on another game, {spec.game}."] if spec.game != policy.spec.game else []
    theirs, ours = (
        {
            name.removeprefix("weights/").removeprefix("params/"): list(array.shape)
            for name, array in arrays.items()
        }
        for arrays in (saved.saved.arrays, named_leaves("weights", policy.weight_shapes()))
    )
    if changed := differences(theirs, ours):
        bound = saved.settings
        name = bound.get("Agent.name", "").strip("'")
        torso = (
            " It has Agent.torso = None." if "Agent.torso" in config.bindings.keys() - bound.keys() else ""
        )
        raise UserError(
            f"{what} is of a {name} agent, whose network differs from this {config.agent.name} agent's "
            f"({'; '.join(changed[:2])}). Use the gin files that it was trained with.{torso}"
        )
    return [*notes, *_check_meaning(saved, config)]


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
