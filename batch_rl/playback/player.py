"""Plays logged episodes again, from their start states and their executed actions."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from batch_rl.envs.atari import POWER_ON, AtariEmulator
from batch_rl.envs.emulator import Emulator, can_restore
from batch_rl.errors import UserError
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.arrays import Array


class Script(NamedTuple):
    """Everything that is needed to play one episode again."""

    emulator: int
    # None if another ale-py saved the state. `Replayer` then finds another way to the start.
    start: bytes | None
    actions: Array
    stuck_frames: Array
    noops: int


def read_scripts(shard: Shard) -> list[Script]:
    if "start_state" in shard.missing:
        raise UserError(
            f"{shard.folder.root} has no emulator states or sticky draws, so it cannot be played again."
        )
    usable = can_restore(shard.spec, shard.platform.versions.get("ale-py"))
    emulators, stuck = shard.read_sidecar("episode_emulator", "stuck_frames")
    episodes = (StoredEpisode(shard, number) for number in range(shard.info.episodes))
    starts = (start if usable or start == POWER_ON else None for start in shard.start_states())
    return [
        Script(emulator, start, np.array(episode.actions), stuck[episode.span], noops)
        for episode, emulator, start, noops in zip(
            episodes, emulators.tolist(), starts, shard.noops, strict=True
        )
    ]


class View(NamedTuple):
    """Asks for a second set of observations of the same play: frames as in `spec`, and optionally the RAM."""

    spec: EnvironmentSpec
    ram: bool


class Replayed(EpisodeLog):
    view: EpisodeLog  # The same episode in the `View`, if one was asked for. It has no action probabilities.


class Player:
    """Plays scripts in turn, on an emulator of its own."""

    def __init__(self, spec: EnvironmentSpec, view: View | None = None):
        self.emulator, self._spec, self._view = Emulator(spec), spec, view
        if view:
            game = self.emulator.game
            assert isinstance(game, AtariEmulator)
            self._ale, self._screens = game.ale, game.add_view(view.spec.observation_shape)

    def play(self, script: Script) -> Replayed:
        """Plays a script and returns its log. If the emulator diverged, the episode may end early or not at all."""
        frame, start = self.emulator.reset(script.noops, script.start)
        log = Replayed(self._spec, frame)
        if self._view:
            log.view = EpisodeLog(self._view.spec, self._screens.frame(), start, script.emulator)
            log.view.lives, log.view.noops = log.lives, script.noops
        self._observe(log)
        for action, stuck in zip(script.actions.tolist(), script.stuck_frames.tolist(), strict=True):
            frame, reward, ended, truncated = self.emulator.step(action, stuck)
            log.add_step(action, reward, frame, ended=ended, truncated=truncated)
            if self._view:
                frame = self._screens.frame()
                log.view.add_step(action, reward, frame, ended=ended, truncated=truncated, stuck_frames=stuck)
            self._observe(log)
            if ended:
                break
        return log

    def _observe(self, log: Replayed) -> None:
        log.lives.append(self.emulator.lives())
        if self._view and self._view.ram:
            log.view.ram += self._ale.getRAM().data


_kept_player = functools.lru_cache(maxsize=1)(Player)  # Loading a ROM costs about as much as 500 steps.


def play_each(spec: EnvironmentSpec, scripts: Mapping[int, Script], view: View | None) -> dict[int, Replayed]:
    """Plays numbered scripts that each have a start state."""
    return {number: _kept_player(spec, view).play(script) for number, script in scripts.items()}


def play_in_turn(
    spec: EnvironmentSpec, scripts: Mapping[int, Script], view: View | None
) -> tuple[dict[int, Replayed], bytes]:
    """Plays numbered scripts in turn on a fresh emulator. Also returns the start of the episode that would follow."""
    player = Player(spec, view)
    return {number: player.play(script) for number, script in scripts.items()}, player.emulator.reset(0)[1]
