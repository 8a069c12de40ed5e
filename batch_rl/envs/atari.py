"""Atari with the 2019 preprocessing. Stickiness is an argument of `step`, so that it can be logged."""

import hashlib
from pathlib import Path

import ale_py
from ale_py import roms

from batch_rl.dataset.arguments import as_switch, check_positive
from batch_rl.dataset.manifest import EnvironmentSpec
from batch_rl.envs.games import CHANGED_ROMS, parse_game, rom_ids, settle_sticky
from batch_rl.errors import UserError
from batch_rl.frames.screens import screens_for
from batch_rl.system.arrays import Array

STICKY_PROBABILITY = 0.25


def atari_environment(
    game: str,
    *,
    sticky_actions: bool | None = None,
    frame_skip: int = 4,
    screen_size: int = 84,
    stack_size: int = 4,
    max_episode_steps: int = 27_000,
) -> EnvironmentSpec:
    """Describes an Atari game under the 2019 protocol, for `make_env` and `DatasetWriter`.

    Sticky actions are on, unless `sticky_actions` or an id such as "PongNoFrameskip-v4" says otherwise.
    """
    sticky = settle_sticky(
        game, None if sticky_actions is None else as_switch("sticky_actions", sticky_actions)
    )
    check_positive(frame_skip=frame_skip, screen_size=screen_size, stack_size=stack_size)
    name = parse_game(game).name
    actions = _load(name).getMinimalActionSet()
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
        sticky_probability=0.0 if sticky is False else STICKY_PROBABILITY,
        frame_skip=frame_skip,
        rom_md5=_rom_md5(name),
    )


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
    """Says so if data imported from 2019, which alone has no ROM hash, was played on another ROM than today's."""
    if spec.kind != "atari" or spec.rom_md5 or spec.game not in CHANGED_ROMS:
        return None
    return (
        f"The ROM of {spec.game} has changed since 2019. An agent that learns from this data is evaluated in a "
        "slightly different game, so its scores may not compare with published ones."
    )


def _load(game: str) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    # Before loadROM: set afterwards, it reads back as 0 while ALE stays sticky.
    ale.setFloat("repeat_action_probability", 0.0)
    ale.setInt("random_seed", 0)
    ale.loadROM(str(_rom_path(game)))
    return ale


class AtariEmulator:
    """An episode here is a function of its start state and of the arguments of `step`."""

    def __init__(self, spec: EnvironmentSpec, noop_max: int = 0):
        check_rom(spec)
        self.ale = _load(spec.game)
        self._skip = spec.frame_skip
        self._noop_max = noop_max
        self._actions = [ale_py.Action(number) for number in spec.action_ids]
        self._held = ale_py.Action.NOOP
        self._screens = screens_for(self.ale, spec.observation_shape)

    def reset(self, seed: int, start: bytes | None = None) -> tuple[Array, bytes]:
        """Returns the first frame and the start state. `start` must be undamaged and from this ale-py."""
        # Saved before the reset, because in some games memory survives it.
        if start is None:
            start = self.ale.cloneState().serialize()
        else:
            self.ale.restoreState(ale_py.ALEState(start))
        self.ale.reset_game()
        self._held = ale_py.Action.NOOP
        for _ in range(seed % (self._noop_max + 1)):
            self.ale.act(self._held)
        self._screens.take(0)
        self._screens.blank(1)
        return self._screens.frame(), start

    def step(self, action: int, stuck_frames: int) -> tuple[Array, float, bool, bool]:
        """Plays the held action for `stuck_frames` frames and then `action`.

        Returns the frame, the raw reward, whether the game is over, and whether ALE cut it off (never).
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
