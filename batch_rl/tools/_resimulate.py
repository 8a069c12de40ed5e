"""Plays logged episodes again, from their start states and their executed actions."""

import importlib.metadata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ale_py
import numpy as np

from batch_rl.envs.atari import AtariEmulator
from batch_rl.envs.emulator import Emulator
from batch_rl.errors import UserError
from batch_rl.sampling.views import Episode, stored_steps
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.manifest import EnvironmentSpec, read_manifest
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.arrays import Array


class Script(NamedTuple):
    """Everything that is needed to play one episode again."""

    emulator: int
    # None if another ale-py saved the state. The emulator's earlier episodes must then be played first.
    start: bytes | None
    actions: Array
    stuck_frames: Array
    noops: int


def read_scripts(shard: Shard) -> list[Script]:
    if "start_state" in shard.missing:
        raise UserError(
            f"{shard.folder.root} has no emulator states or sticky draws, so it cannot be played again."
        )
    # ALE accepts a damaged or foreign state silently. The reader checks for damage, and this for the version.
    installed = importlib.metadata.version("ale-py")
    usable = shard.spec.kind != "atari" or shard.info.platform.get("ale-py") == installed
    emulators, stuck = shard.read_sidecar("episode_emulator", "stuck_frames")
    episodes = (StoredEpisode(shard, number) for number in range(shard.info.episodes))
    return [
        Script(emulator, start if usable else None, np.array(episode.actions), stuck[episode.span], noops)
        for episode, emulator, start, noops in zip(
            episodes, emulators.tolist(), shard.start_states(), shard.noops, strict=True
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


def play_all(
    spec: EnvironmentSpec, scripts: Sequence[Script], view: View | None = None
) -> tuple[list[Replayed], bytes]:
    """Plays scripts in turn on a fresh emulator. Also returns the start of the episode that would follow."""
    player = Player(spec, view)
    return [player.play(script) for script in scripts], player.emulator.reset(0)[1]


class NativeFrame(NamedTuple):
    """One frame of the console, as `resimulate` yields it. It lasts 1/60 of a second, and a step has several."""

    step: int  # The episode's step that the frame belongs to, or -1 for the screen after the reset.
    action: int  # ALE's id of the action that was executed; see `EnvironmentSpec.action_ids`.
    reward: float  # The unclipped reward of this frame alone.
    rgb: Array  # (height, 160, 3) uint8
    ram: Array  # (128,) uint8


def _executed(spec: EnvironmentSpec, script: Script) -> Array:
    executed = np.empty((len(script.actions), spec.frame_skip), np.int32)
    held = ale_py.Action.NOOP.value
    for row, action, stuck in zip(
        executed, script.actions.tolist(), script.stuck_frames.tolist(), strict=True
    ):
        row[:stuck], row[stuck:] = held, spec.action_ids[action]
        held = row[-1]
    return executed


def _atari_script(stored: StoredEpisode) -> Script:
    if stored.spec.kind != "atari":
        raise UserError(
            f"Only Atari episodes have screens and executed actions, and {stored.spec.game} is not Atari."
        )
    return read_scripts(stored.shard)[stored.number]


def executed_actions(episode: Episode) -> Array:
    """Returns the action that the console executed in each frame of an Atari episode.

    With sticky actions this differs from the agent's choice, since a frame may repeat the previous action.

    Example:
        episode = batch_rl.open_dataset("data/Pong/1").episodes[0]
        print(executed_actions(episode).shape)  # (len(episode), 4)

    Args:
        episode: one of a dataset's `episodes`, of T steps.

    Returns:
        A (T, frame_skip) int32 array of ALE's action ids. `EnvironmentSpec.action_ids` maps the dataset's actions
        to these ids.

    Raises:
        UserError: if the episode is not Atari, or has no emulator state, as in imported data.
    """
    stored, steps = stored_steps(episode)
    return _executed(stored.spec, _atari_script(stored))[steps]


def resimulate(episode: Episode) -> Iterator[NativeFrame]:
    """Plays an Atari episode again, and yields every frame in colour, with the console's memory.

    Example:
        episode = batch_rl.open_dataset("data/Pong/1").episodes[0]
        for frame in resimulate(episode):
            print(frame.step, frame.rgb.shape, frame.ram.shape)  # -1 (210, 160, 3) (128,), and so on

    Args:
        episode: one of a dataset's `episodes`.

    Yields:
        A `NativeFrame` for the screen after the reset, unless a subset has cut off the episode's start. Then come
        `frame_skip` of them for each step, or fewer for the step in which the game ends.

    Raises:
        UserError: if the episode is not Atari, has no emulator state (as in imported data), or does not repeat
            with the installed ale-py.
    """
    stored, steps = stored_steps(episode)
    return _native_frames(stored, steps, _atari_script(stored))


def _native_frames(stored: StoredEpisode, steps: slice, script: Script) -> Iterator[NativeFrame]:
    player = Player(stored.spec)
    if script.start is None:
        for earlier in _earlier_scripts(stored, script.emulator):
            player.play(earlier)
    emulator = player.emulator
    emulator.reset(script.noops, script.start)
    assert isinstance(emulator.game, AtariEmulator)
    ale = emulator.game.ale
    if steps.start == 0:
        yield NativeFrame(-1, ale_py.Action.NOOP.value, 0.0, ale.getScreenRGB(), ale.getRAM())
    rewards = stored.shard.raw_rewards[stored.span]
    for step, actions in enumerate(_executed(stored.spec, script)[: steps.stop].tolist()):
        total = 0.0
        for action in actions:
            reward = float(ale.act(ale_py.Action(action)))
            total += reward
            if step >= steps.start:
                yield NativeFrame(step, action, reward, ale.getScreenRGB(), ale.getRAM())
            if over := ale.game_over(with_truncation=False):
                break
        if total != rewards[step] or over != (step == stored.length - 1 and not stored.truncated):
            raise UserError(
                f"The emulator left the logged episode at step {step}. Install the ale-py version that made the "
                f"data, {stored.shard.info.platform.get('ale-py', 'which is not recorded')}."
            )


def _earlier_scripts(stored: StoredEpisode, emulator: int) -> Iterator[Script]:
    folder, index = stored.shard.folder, stored.shard.info.index
    manifest = read_manifest(folder)
    for info in manifest.shards:
        if info.index <= index:
            stop = stored.number if info.index == index else None
            scripts = read_scripts(Shard(folder, manifest, info))[:stop]
            yield from (script for script in scripts if script.emulator == emulator)
