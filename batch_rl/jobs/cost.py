"""Estimates of the disk and files that runs will take, from a little random play."""

import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from batch_rl.envs.emulator import Emulator
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.layout import SHARD_FIELDS
from batch_rl.storage.manifest import EnvironmentSpec

if TYPE_CHECKING:
    from batch_rl.config.settings import Config

# Skilled play moves more of the screen than random play. See "Skilled play" in docs/performance.md.
SKILLED_SLOWDOWN = 1.5  # How many times longer an update takes on the sparse kernels.
SKILLED_GROWTH = 1.5  # How many times larger a compressed frame is.


class RandomPlay(NamedTuple):
    steps_per_second: float  # Of the emulator alone.
    bytes_per_step: float  # Of the compressed frames.
    episodes: list[EpisodeLog]


def random_play(spec: EnvironmentSpec, *, steps: int = 300, seconds: float = 0.0) -> RandomPlay:
    """Plays random actions for at least `steps` steps and `seconds` seconds, and measures speed and frame size."""
    emulator, rng = Emulator(spec), np.random.default_rng(0)
    episodes: list[EpisodeLog] = []
    spent, played = 0.0, 0
    while spent < seconds or played < steps:
        began = time.perf_counter()
        first = None if episodes and not episodes[-1].ended else emulator.reset(len(episodes))[0]
        action = int(rng.integers(spec.num_actions))
        frame, reward, ended, truncated = emulator.step(action, 0)
        spent, played = spent + time.perf_counter() - began, played + 1
        if first is not None:
            episodes.append(EpisodeLog(spec, first))
        episodes[-1].add_step(action, reward, frame, ended=ended, truncated=truncated)
    size = sum(len(block) for episode in episodes for block in episode.blocks if isinstance(block, bytes))
    return RandomPlay(played / spent, size / played, episodes)


def _count_policies(config: "Config") -> int:
    runner = config.runner
    return len({*range(0, runner.num_iterations, runner.policy_period), runner.num_iterations - 1})


def disk_range(config: "Config", bytes_per_step: float, weight_bytes: int) -> list[float]:
    """Estimates a finished run's bytes twice: with frames the size of random play's, and of skilled play's."""
    frames = config.runner.num_iterations * config.runner.training_steps * bytes_per_step
    copies = _count_policies(config) + 2 * 4  # Two checkpoints, each with two networks and two moments.
    weights = copies * weight_bytes
    return [frames + weights, SKILLED_GROWTH * frames + weights]


def count_files(config: "Config", *, offline: bool) -> int:
    shards = 0 if offline else config.runner.num_iterations * (len(SHARD_FIELDS) + 1)
    # The manifest, config, metrics, TensorBoard events, lock, job record and log.
    return shards + _count_policies(config) + min(2, config.runner.num_iterations) + 7
