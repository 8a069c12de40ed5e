"""Plays a run's episodes again on all cores, to check its frames or to rebuild them."""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager
from typing import NamedTuple, Self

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
from batch_rl.tools._player import Replayed, Script, View, play_each, play_in_turn, read_scripts
from batch_rl.usercode.trust import ImportGuard

_STEPS_PER_TASK = 500  # Shorter episodes go to a worker together.
_STEPS_AHEAD = 27_000  # Per core, so that the others have work while one plays the longest episode.

Played = Iterator[tuple[int, Replayed]]  # Episodes of one shard, each with its number, in order.


class _Task(NamedTuple):
    shard: Shard
    steps: int
    result: Callable[[], dict[int, Replayed]]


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

    def play(self, wanted: Iterable[tuple[Shard, Collection[int]]]) -> Iterator[tuple[Shard, Played]]:
        """Plays these episodes of these shards again. It plays ahead into the next shards, so that no core waits."""
        for shard, tasks in itertools.groupby(self._ahead(self._tasks(wanted)), lambda task: task.shard):
            yield shard, (episode for task in tasks for episode in _result(task).items())

    def _ahead(self, tasks: Iterator[_Task]) -> Iterator[_Task]:
        """Takes each task some time before it yields it."""
        begun: collections.deque[_Task] = collections.deque()
        steps = 0
        for task in tasks:
            begun.append(task)
            steps += task.steps
            while steps > _STEPS_AHEAD * self._cores:
                steps -= begun[0].steps
                yield begun.popleft()
        yield from begun

    def _tasks(self, wanted: Iterable[tuple[Shard, Collection[int]]]) -> Iterator[_Task]:
        for shard, numbers in wanted:
            try:
                scripts = read_scripts(shard.unloaded())
                check_playable(self._spec)
                if scripts[0].start is None:
                    yield _Task(
                        shard, shard.info.steps, functools.partial(self._after_earlier, shard, numbers)
                    )
                    continue
                for group in _groups({number: scripts[number] for number in sorted(numbers)}):
                    steps = sum(len(script.actions) for script in group.values())
                    yield _Task(
                        shard, steps, self._workers.submit(play_each, self._spec, group, self._view).result
                    )
            except (UserError, BrokenProcessPool) as error:
                # It is raised once the shards before this one are done.
                failed: Future[dict[int, Replayed]] = Future()
                failed.set_exception(error)
                yield _Task(shard, 0, failed.result)
                return

    def _after_earlier(self, shard: Shard, numbers: Collection[int]) -> dict[int, Replayed]:
        while self._played <= self.shards.index(shard):
            logs = self._in_order(read_scripts(self.shards[self._played]))
            self._played += 1
        return {number: logs[number] for number in sorted(numbers)}

    def _in_order(self, scripts: Sequence[Script]) -> dict[int, Replayed]:
        """Plays a whole shard, with each emulator going on from where the shard before left it."""
        chains: dict[int, dict[int, Script]] = collections.defaultdict(dict)
        for number, script in enumerate(scripts):
            chain = chains[script.emulator]
            start = script.start or (None if chain else self._next_starts.get(script.emulator))
            chain[number] = script._replace(start=start)
        tasks = {
            emulator: self._workers.submit(play_in_turn, self._spec, chain, self._view)
            for emulator, chain in chains.items()
        }
        self._next_starts |= {emulator: task.result()[1] for emulator, task in tasks.items()}
        return {number: log for task in tasks.values() for number, log in task.result()[0].items()}


def _groups(scripts: Mapping[int, Script]) -> Iterator[dict[int, Script]]:
    group, steps = {}, 0
    for number, script in scripts.items():
        group[number], steps = script, steps + len(script.actions)
        if steps >= _STEPS_PER_TASK:
            yield group
            group, steps = {}, 0
    if group:
        yield group


def _result(task: _Task) -> dict[int, Replayed]:
    try:
        return task.result()
    except BrokenProcessPool:
        raise UserError(
            "An emulator process died. If the system killed it, free some memory and retry."
        ) from None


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
    with Replayer(run) as replayer:
        sizes = [shard.info.episodes for shard in replayer.shards]
        firsts = dict(zip(replayer.shards, itertools.accumulate([0, *sizes]), strict=False))
        wanted = (
            (s, set((chosen - first).tolist()) & set(range(s.info.episodes))) for s, first in firsts.items()
        )
        for shard, played in replayer.play((shard, numbers) for shard, numbers in wanted if numbers):
            for number, log in played:
                progress((firsts[shard] + number) / total, "playing episodes again")
                if what := difference(log, StoredEpisode(shard, number), frames=True):
                    episode = f"Episode {firsts[shard] + number} of {run[0].root}"
                    problems.append(f"{episode}: the stored {what} are not the emulator's.")
    return problems
