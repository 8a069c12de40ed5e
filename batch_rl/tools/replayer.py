"""Plays a run's episodes again on all cores, to check its frames or to rebuild them."""

import collections
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager
from typing import Self

import numpy as np

from batch_rl.console.progress import progress
from batch_rl.envs.emulator import check_playable
from batch_rl.envs.gym import gym_modules
from batch_rl.errors import UserError
from batch_rl.storage.discovery import PathLike, named_folder
from batch_rl.storage.manifest import Run
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.machine import usable_cores
from batch_rl.system.workers import Workers
from batch_rl.tools._player import Replayed, Script, View, play_all, read_scripts
from batch_rl.usercode.trust import ImportGuard

_STEPS_PER_TASK = 10_000  # Loading a ROM costs about as much as 300 steps.


def playing(run: Run, named: PathLike, trust: bool) -> AbstractContextManager[None]:
    """Returns the context in which to play a run's episodes. It imports any module that the environment needs.

    Code inside the run's folder, or inside the folder that the user `named`, runs only with `trust`.
    """
    return ImportGuard([named_folder(named), run[0].root], trust).importing(gym_modules(run[1].environment))


class Replayer:
    """Plays a run's episodes again in worker processes.

    Ask for the shards in order. If another version of ale-py saved the start states, each shard can be played only
    after all those before it.
    """

    def __init__(self, run: Run, view: View | None = None):
        folder, manifest = run
        self._view = view
        self.shards = [Shard(folder, manifest, info) for info in manifest.shards]
        self._spec = manifest.environment
        self._cores = usable_cores()
        self._workers = Workers(self._cores)
        self._played = 0  # How many shards were played to reach the states in `_next_starts`.
        self._next_starts: dict[int, bytes] = {}  # By emulator, in this ale-py's format.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown(cancel_futures=True)

    def episodes(self, shard: Shard, wanted: Container[int]) -> Iterator[tuple[int, Replayed]]:
        """Plays the `wanted` episodes of a shard again, and yields each one's number and log, in order."""
        scripts = read_scripts(shard.unloaded())
        check_playable(self._spec)
        try:
            if scripts[0].start is not None:
                yield from self._from_states({i: script for i, script in enumerate(scripts) if i in wanted})
                return
            while self._played <= self.shards.index(shard):
                logs = self._in_order(read_scripts(self.shards[self._played]))
                self._played += 1
            yield from ((i, logs[i]) for i in sorted(logs) if i in wanted)
        except BrokenProcessPool:
            raise UserError(
                "An emulator process died. If the system killed it, free some memory and retry."
            ) from None

    def _submit(self, scripts: Mapping[int, Script]) -> Future[tuple[dict[int, Replayed], bytes]]:
        return self._workers.submit(play_all, self._spec, scripts, self._view)

    def _from_states(self, scripts: Mapping[int, Script]) -> Iterator[tuple[int, Replayed]]:
        """Plays episodes from their own start states, in tasks of about equal length, a few ahead of the caller."""
        numbers = np.array(list(scripts))
        steps = np.cumsum([len(script.actions) for script in scripts.values()])
        tasks = steps // min(_STEPS_PER_TASK, steps.max(initial=0) // self._cores + 1)
        running = []
        for task in np.unique(tasks):
            running.append(self._submit({i: scripts[i] for i in numbers[tasks == task].tolist()}))
            if len(running) > 2 * self._cores:
                yield from running.pop(0).result()[0].items()
        for waiting in running:
            yield from waiting.result()[0].items()

    def _in_order(self, scripts: Sequence[Script]) -> dict[int, Replayed]:
        """Plays a whole shard, with each emulator going on from where the shard before left it."""
        chains: dict[int, dict[int, Script]] = collections.defaultdict(dict)
        for number, script in enumerate(scripts):
            chain = chains[script.emulator]
            start = script.start or (None if chain else self._next_starts.get(script.emulator))
            chain[number] = script._replace(start=start)
        tasks = {emulator: self._submit(chain) for emulator, chain in chains.items()}
        self._next_starts |= {emulator: task.result()[1] for emulator, task in tasks.items()}
        return {number: log for task in tasks.values() for number, log in task.result()[0].items()}


def difference(log: Replayed, stored: StoredEpisode, *, frames: bool) -> str | None:
    """Names what differs between an episode as played and as stored, if anything does."""
    if (log.length, log.ended, log.truncated) != (stored.length, True, stored.truncated):
        return "ends"
    if not np.array_equal(log.raw_rewards, stored.shard.raw_rewards[stored.span]):
        return "rewards"
    if (lives := stored.per_frame("lives")) is not None and not np.array_equal(log.lives, lives):
        return "lives"
    blocks = range(len(log.blocks) if frames else 0)
    if log.last_frame() != stored.last_frame() or any(log.block(i) != stored.block(i) for i in blocks):
        return "frames"
    return None


def not_reproduced(shard: Shard, what: str) -> UserError:
    version = shard.platform.versions.get("ale-py")
    return UserError(
        f"The emulator does not reproduce shard {shard.info.index} of {shard.folder.root}: {what} differ. It was not "
        f"written, and those before it are kept. Install the ale-py version that made it, {version}."
    )


def check_against_emulator(run: Run, count: int) -> list[str]:
    """Plays `count` episodes spread evenly over the run. Returns a line per problem."""
    total = sum(info.episodes for info in run[1].shards)
    chosen = np.unique(np.linspace(0, total - 1, count).round().astype(int))
    problems: list[str] = []
    first = 0
    with Replayer(run) as replayer:
        for shard in replayer.shards:
            wanted = set((chosen - first).tolist()) & set(range(shard.info.episodes))
            for number, log in replayer.episodes(shard, wanted) if wanted else ():
                progress((first + number) / total, "playing episodes again")
                if what := difference(log, StoredEpisode(shard, number), frames=True):
                    problems.append(
                        f"Episode {first + number} of {run[0].root}: the stored {what} are not the emulator's."
                    )
            first += shard.info.episodes
    return problems
