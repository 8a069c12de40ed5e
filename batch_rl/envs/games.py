"""Game names, in every spelling that users type."""

import functools
import re
from typing import NamedTuple

from batch_rl.console.wording import on_or_off
from batch_rl.errors import UserError, suggest

# The games of the 2019 DQN Replay Dataset.
_GAMES = """
AirRaid Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk Bowling Boxing
Breakout Carnival Centipede ChopperCommand CrazyClimber DemonAttack DoubleDunk ElevatorAction Enduro
FishingDerby Freeway Frostbite Gopher Gravitar Hero IceHockey Jamesbond JourneyEscape Kangaroo Krull
KungFuMaster MontezumaRevenge MsPacman NameThisGame Phoenix Pitfall Pong Pooyan PrivateEye Qbert Riverraid
RoadRunner Robotank Seaquest Skiing Solaris SpaceInvaders StarGunner Tennis TimePilot Tutankham UpNDown
Venture VideoPinball WizardOfWor YarsRevenge Zaxxon
"""
GAMES = tuple(_GAMES.split())

# The games whose ROM in ale-py 0.12 differs from the one in atari-py 0.2.6, which has the ROMs of 2019.
_CHANGED = """
Amidar Assault Atlantis BankHeist BattleZone Berzerk Carnival Centipede DemonAttack DoubleDunk Gopher Gravitar
IceHockey Krull KungFuMaster MsPacman NameThisGame Pitfall Pooyan Riverraid RoadRunner Skiing SpaceInvaders Tennis
Tutankham Venture VideoPinball WizardOfWor YarsRevenge
"""
CHANGED_ROMS = frozenset(_CHANGED.split())

_TWO_PLAYER = ("Combat", "Joust", "MazeCraze", "Warlords")
_ID = re.compile(
    r"(?:ale_py:)?(?:ALE/)?(.*?)(NoFrameskip|Deterministic)?(?:-v([045]))?", re.IGNORECASE | re.DOTALL
)
_RANDOM_SKIP = 0  # The ids without NoFrameskip or Deterministic draw 2, 3 or 4 frames at each step.


class Game(NamedTuple):
    name: str
    implied_sticky: bool | None  # What a Gym id's version means: -v0 is sticky and -v4 is not.
    implied_skip: int | None  # The frames per step that a Gym id means. NoFrameskip leaves them to its user.


@functools.cache
def rom_ids() -> dict[str, str]:
    """Returns ale-py's ROM id for each game's name, such as "ms_pacman" for "MsPacman"."""
    from ale_py import roms

    return {rom.title().replace("_", ""): rom for rom in sorted(roms.get_all_rom_ids())}


def parse_game(text: str) -> Game:
    match = _ID.fullmatch(text.strip())
    assert match  # The pattern matches any text.
    letters = re.sub(r"[\s_.'*-]", "", match[1]).lower()
    name = next((name for name in rom_ids() if name.lower() == letters), None)
    if name is None:
        hint = suggest(letters, rom_ids()) or " Games are named like Breakout, Pong or MsPacman."
        raise UserError(f"Unknown game '{text}'.{hint}")
    if name in _TWO_PLAYER:
        raise UserError(f"{name} has no one-player game, so an agent cannot play it. Choose another game.")
    variant, version = (match[2] or "").lower(), match[3]
    skip = None
    if variant == "deterministic":
        skip = 3 if name == "SpaceInvaders" else 4  # At 4, its blinking shots would never be seen.
    elif not variant and version in ("0", "4"):
        skip = _RANDOM_SKIP
    return Game(name, {"0": True, "4": False}.get(version), skip)


def settle_frame_skip(typed: str, asked: int | None) -> int | None:
    """Returns the frames per step, according to the game's id as `typed` and the user's setting `asked`.

    It returns None if neither says, and raises UserError if they disagree or if the id's skip is random.
    """
    name, sticky, implied = parse_game(typed)
    if implied == _RANDOM_SKIP:
        raise UserError(
            f"The id {typed} skips 2 to 4 frames at random, and batch_rl skips the same number at every step. "
            f"For 4 frames and sticky actions {on_or_off(sticky)}, write {name}NoFrameskip-v{0 if sticky else 4}."
        )
    if None not in (implied, asked) and implied != asked:
        raise UserError(
            f"The id {typed} means a frame skip of {implied}, but it is set to {asked}. Name the game as {name}, "
            "or drop that setting."
        )
    return asked if implied is None else implied


def settle_sticky(typed: str, asked: bool | None) -> bool | None:
    """Returns whether actions are sticky, according to the game's id as `typed` and the user's setting `asked`.

    It returns None if neither says, and raises UserError if they disagree.
    """
    name, implied, _ = parse_game(typed)
    if None not in (implied, asked) and implied != asked:
        raise UserError(
            f"The id {typed} means sticky actions {on_or_off(implied)}, but they are set to {on_or_off(asked)}. "
            f"Name the game as {name}, or pass --{'' if implied else 'no'}sticky_actions."
        )
    return asked if implied is None else implied
