"""Checks a run's episodes against the emulator."""

import itertools

import numpy as np

from batch_rl.console.progress import progress
from batch_rl.playback.checks import difference
from batch_rl.playback.replayer import replaying
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.manifest import Run
from batch_rl.storage.shard import StoredEpisode


def check_against_emulator(run: Run, count: int, named: PathLike, trust: bool) -> list[str]:
    """Plays `count` episodes spread evenly over the run. Returns a line per problem."""
    total = sum(info.episodes for info in run[1].shards)
    chosen = np.unique(np.linspace(0, total - 1, count).round().astype(int))
    problems: list[str] = []
    with replaying(run, named, trust) as replayer:
        sizes = [shard.info.episodes for shard in replayer.shards]
        firsts = dict(zip(replayer.shards, itertools.accumulate([0, *sizes]), strict=False))
        wanted = (
            (s, set((chosen - first).tolist()) & set(range(s.info.episodes))) for s, first in firsts.items()
        )
        for shard, played in replayer.play((shard, numbers) for shard, numbers in wanted if numbers):
            for number, log in played:
                progress((firsts[shard] + number) / total, "playing episodes again")
                if what := difference(log, StoredEpisode(shard, number), frames=shard.frames_path.exists()):
                    episode = f"Episode {firsts[shard] + number} of {run[0].root}"
                    problems.append(f"{episode}: the stored {what} are not the emulator's.")
    return problems
