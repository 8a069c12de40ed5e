"""Game names, in every spelling that users type."""

import functools
import re
from typing import NamedTuple

from batch_rl.errors import UserError, suggest
from batch_rl.system.wording import on_or_off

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
_ID = re.compile(r"(?:ALE/)?(.*?)(?:NoFrameskip|Deterministic)?(?:-v([045]))?", re.IGNORECASE | re.DOTALL)


class Game(NamedTuple):
    name: str
    implied_sticky: bool | None  # What a Gym id's version means: -v0 is sticky and -v4 is not.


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
    return Game(name, {"0": True, "4": False}.get(match[2]))


def settle_sticky(typed: str, asked: bool | None) -> bool | None:
    """Returns whether actions are sticky, according to the game's id as `typed` and the user's setting `asked`.

    It returns None if neither says, and raises UserError if they disagree.
    """
    name, implied = parse_game(typed)
    if None not in (implied, asked) and implied != asked:
        raise UserError(
            f"The id {typed} means sticky actions {on_or_off(implied)}, but they are set to {on_or_off(asked)}. "
            f"Name the game as {name}, or pass --{'' if implied else 'no'}sticky_actions."
        )
    return asked if implied is None else implied
