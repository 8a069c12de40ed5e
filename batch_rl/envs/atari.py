"""Atari with the preprocessing of the 2019 DQN Replay Dataset.

With sticky actions, each frame may repeat the previously executed action instead of the chosen one. ALE's own version
of this is switched off. The caller tells `step` how many frames stick, so that the number can be logged.
"""

import dataclasses
import hashlib
from pathlib import Path

import ale_py
from ale_py import roms

from batch_rl.arguments import as_switch, check_at_least, check_positive
from batch_rl.envs.games import CHANGED_ROMS, parse_game, rom_ids, settle_frame_skip, settle_sticky
from batch_rl.errors import UserError
from batch_rl.frames.screens import Mirrored, Screens, screens_for
from batch_rl.storage.manifest import NUM_ALE_ACTIONS, EnvironmentSpec
from batch_rl.system.arrays import Array

STICKY_PROBABILITY = 0.25
MOST_NOOPS = 10_000
POWER_ON = (
    b""  # The start state of a console that was just switched on. It is the same in every version of ale-py.
)


def atari_environment(
    game: str,
    *,
    sticky_actions: bool | None = None,
    frame_skip: int | None = None,
    screen_size: int = 84,
    stack_size: int = 4,
    max_episode_steps: int | None = 27_000,
    full_action_space: bool = False,
    mode: int | None = None,
    difficulty: int | None = None,
    sticky_probability: float | None = None,
    noop_max: int = 0,
) -> EnvironmentSpec:
    """Describes an Atari game, for `make_env` and `DatasetWriter`. The defaults are those of the 2019 dataset.

    Example:
        spec = batch_rl.atari_environment("Pong", sticky_actions=False)
        print(spec.observation_shape, spec.num_actions)  # (84, 84) 6
        env = batch_rl.make_env(spec)

    Args:
        game: a name such as "Pong" or "ms_pacman", or a Gym id such as "PongNoFrameskip-v4".
        sticky_actions: whether a frame may repeat the last executed action instead of the chosen one. None means on,
            unless `game` is an id that ends in -v4.
        frame_skip: the number of game frames in one step. None means 4, or what a Deterministic id has.
        screen_size: the height and width of an observed frame, in pixels.
        stack_size: the number of consecutive frames in a state.
        max_episode_steps: the time limit, in steps. An episode that reaches it is truncated. None is no limit.
        full_action_space: use all of ALE's 18 actions, in place of the game's minimal set.
        mode: one of the game's variations, by ALE's number. None is the game's default.
        difficulty: one of the game's difficulties, by ALE's number. None is the game's default.
        sticky_probability: the chance that a frame repeats the last executed action. None means 0.25, or 0 if sticky
            actions are off.
        noop_max: each episode begins with 0 to this many frames of no action.
    """
    asked = None if sticky_actions is None else as_switch("sticky_actions", sticky_actions)
    sticky = settle_sticky(game, asked)
    frame_skip = settle_frame_skip(game, frame_skip)
    frame_skip = 4 if frame_skip is None else frame_skip
    check_positive(frame_skip=frame_skip, screen_size=screen_size, stack_size=stack_size)
    if max_episode_steps is not None:
        check_positive(max_episode_steps=max_episode_steps)
    name = parse_game(game).name
    check_noops(noop_max)
    ale = _load(name, mode, difficulty)
    full = as_switch("full_action_space", full_action_space)
    actions = ale.getLegalActionSet() if full else ale.getMinimalActionSet()
    return EnvironmentSpec(
        game=name,
        kind="atari",
        observation_shape=(screen_size, screen_size),
        observation_dtype="uint8",
        stack_size=stack_size,
        action_names=tuple(action.name for action in actions),
        action_ids=tuple(action.value for action in actions),
        clip_rewards=True,
        max_episode_steps=max_episode_steps,
        sticky_probability=_settle_probability(sticky, sticky_probability),
        frame_skip=frame_skip,
        rom_md5=_rom_md5(name),
        mode=None if mode is None else int(mode),
        difficulty=None if difficulty is None else int(difficulty),
        noop_max=int(noop_max),
    )


def _settle_probability(sticky_actions: bool | None, probability: float | None) -> float:
    """Returns the chance that a frame sticks, given the two settings for it. None means that one is not set."""
    if probability is None:
        return 0.0 if sticky_actions is False else STICKY_PROBABILITY
    if isinstance(probability, str) or not 0 <= probability < 1:
        raise UserError(f"sticky_probability must be at least 0 and below 1, not {probability!r}.")
    if probability and sticky_actions is False:
        raise UserError(f"Sticky actions are off, but sticky_probability is {probability}. Drop one of them.")
    return float(probability)


def check_noops(noop_max: int) -> None:
    check_at_least(0, noop_max=noop_max)
    if noop_max > MOST_NOOPS:
        raise UserError(f"noop_max must be at most {MOST_NOOPS:,} frames, not {noop_max:,}.")


def with_all_actions(spec: EnvironmentSpec) -> EnvironmentSpec:
    """Returns `spec` with all 18 of ALE's actions, so that an action's index equals its ALE id."""
    ids = tuple(range(NUM_ALE_ACTIONS))
    return dataclasses.replace(spec, action_names=tuple(ale_py.Action(i).name for i in ids), action_ids=ids)


def _rom_md5(game: str) -> str:
    return hashlib.md5(_rom_path(game).read_bytes(), usedforsecurity=False).hexdigest()


def _rom_path(game: str) -> Path:
    try:
        path = roms.get_rom_path(rom_ids()[game])
    except OSError as error:
        raise UserError(f"ale-py cannot load the ROM of {game} ({error}). Install ale-py again.") from error
    assert path  # The id is one of ale-py's own.
    return path


def check_rom(spec: EnvironmentSpec) -> None:
    installed = _rom_md5(parse_game(spec.game).name)
    if spec.rom_md5 not in (None, installed):
        raise UserError(
            f"The data was made with the {spec.game} ROM {spec.rom_md5}, but the installed one is "
            f"{installed}. Install the ale-py version that the manifest names."
        )


def rom_warning(spec: EnvironmentSpec) -> str | None:
    """Returns a warning if the data is from 2019 and the game's ROM has changed since, and otherwise None.

    Data that was imported from 2019 is recognised by having no ROM hash.
    """
    if spec.kind != "atari" or spec.rom_md5 or spec.game not in CHANGED_ROMS:
        return None
    return (
        f"The ROM of {spec.game} has changed since 2019. An agent that learns from this data is evaluated in a "
        "slightly different game, so its scores may not compare with published ones."
    )


def _load(game: str, mode: int | None = None, difficulty: int | None = None) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    # This must come before loadROM. If it is set afterwards, it reads back as 0 but ALE stays sticky.
    ale.setFloat("repeat_action_probability", 0.0)
    ale.setInt("random_seed", 0)
    ale.loadROM(str(_rom_path(game)))
    for name, value, valid, choose in (
        ("mode", mode, ale.getAvailableModes, ale.setMode),
        ("difficulty", difficulty, ale.getAvailableDifficulties, ale.setDifficulty),
    ):
        if value is None:
            continue
        if value not in valid():
            raise UserError(
                f"{game} has no {name} {value!r}. Use one of {', '.join(map(str, sorted(valid())))}."
            )
        choose(int(value))  # It takes effect at the next reset.
    return ale


class AtariEmulator:
    """Plays one Atari game deterministically.

    An episode depends only on its start state, its number of initial no-ops and the arguments of `step`.
    """

    def __init__(self, spec: EnvironmentSpec):
        check_rom(spec)
        self.ale = _load(spec.game, spec.mode, spec.difficulty)
        self._power_on = self.ale.cloneState()
        self._skip = spec.frame_skip
        self._noop_max = spec.noop_max
        self._actions = [ale_py.Action(number) for number in spec.action_ids]
        self._held = ale_py.Action.NOOP
        self._screens = screens_for(self.ale, spec.observation_shape)

    def add_view(self, shape: tuple[int, ...]) -> Screens:
        """Returns screens whose `frame` shows each step in another shape. Call it before the first reset."""
        view = screens_for(self.ale, shape)
        self._screens = Mirrored(self._screens, view)
        return view

    def reset(self, seed: int, start: bytes | None = None) -> tuple[Array, bytes]:
        """Begins an episode, and returns its first frame and its start state (ALE's state before the reset).

        Pass `start` to play an earlier episode again. It must be undamaged, and come from this version of ale-py,
        unless it is `POWER_ON`.

        The episode begins with `seed % (noop_max + 1)` no-ops, so a logged number of no-ops can serve as the seed.
        """
        # Saved before the reset, because in some games memory survives it.
        if start is None:
            # `serialize` gives the same bytes, but fails before ale-py 0.12, where they come in a tuple.
            saved: bytes | tuple[bytes] = self.ale.cloneState().__getstate__()
            start = saved[0] if isinstance(saved, tuple) else saved
        else:
            self.ale.restoreState(ale_py.ALEState(start) if start else self._power_on)
        self.ale.reset_game()
        self._held = ale_py.Action.NOOP
        for _ in range(seed % (self._noop_max + 1)):
            self.ale.act(self._held)
        self._screens.take(0)
        self._screens.blank(1)
        return self._screens.frame(), start

    def step(self, action: int, stuck_frames: int) -> tuple[Array, float, bool, bool]:
        """Plays one step: the last executed action for `stuck_frames` frames, and `action` for the rest.

        Returns the frame, the unclipped reward, whether the game is over, and whether it was cut off. The last is
        always False, because `Emulator` applies the time limit.
        """
        ale, skip = self.ale, self._skip
        first_pooled = max(0, skip - 2)
        reward = 0
        over = False
        for frame in range(skip):
            if frame >= stuck_frames:
                self._held = self._actions[action]
            reward += ale.act(self._held)
            over = ale.game_over(with_truncation=False)
            if frame >= first_pooled:
                self._screens.take(frame - first_pooled)
            if over:  # As in Dopamine, a step that ends early pools screens left from the step before.
                break
        return self._screens.frame(), float(reward), over, False
