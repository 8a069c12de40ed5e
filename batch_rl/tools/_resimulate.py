"""Shows a logged Atari episode as the console played it: every frame's action, screen and memory."""

from collections.abc import Iterator
from typing import NamedTuple

import ale_py
import numpy as np

from batch_rl.dataset.episode import Episode, stored_steps
from batch_rl.envs.atari import POWER_ON, AtariEmulator
from batch_rl.errors import UserError
from batch_rl.playback.checks import difference
from batch_rl.playback.player import Player, Script, read_scripts
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.arrays import Array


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
    if script.start is None and stored.shard.running_checksums:
        plain = script._replace(start=POWER_ON)
        script = script if difference(Player(stored.spec).play(plain), stored) else plain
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
                f"data, {stored.shard.platform.versions.get('ale-py', 'which is not recorded')}."
            )


def _earlier_scripts(stored: StoredEpisode, emulator: int) -> Iterator[Script]:
    folder, manifest, index = stored.shard.folder, stored.shard.manifest, stored.shard.info.index
    for info in manifest.shards:
        if info.index <= index:
            stop = stored.number if info.index == index else None
            scripts = read_scripts(Shard(folder, manifest, info))[:stop]
            yield from (script for script in scripts if script.emulator == emulator)
