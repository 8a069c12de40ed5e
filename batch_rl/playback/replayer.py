"""Plays a run's episodes again on all cores.

An episode normally begins from its saved start state, which only the version of ale-py that saved it can load. With
another version it begins on a console that was just switched on. Most games then play the same, which the checksums
show. Where they do not, the game remembers earlier episodes, and each emulator's are played in order.
"""

import collections
import contextlib
import contextvars
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import msgspec

from batch_rl.envs.atari import POWER_ON
from batch_rl.envs.emulator import can_restore, check_playable
from batch_rl.envs.gym import gym_modules
from batch_rl.errors import UserError
from batch_rl.playback.cache import ShardCache
from batch_rl.playback.checks import NotReproduced, checked
from batch_rl.playback.player import Replayed, Script, View, play_each, play_in_turn, read_scripts
from batch_rl.storage.discovery import PathLike, named_folder
from batch_rl.storage.manifest import Run
from batch_rl.storage.shard import Shard
from batch_rl.system.machine import library_versions, usable_cores
from batch_rl.system.workers import Workers
from batch_rl.usercode.trust import ImportGuard

_STEPS_PER_TASK = 500  # Shorter episodes go to a worker together.
_STEPS_AHEAD = 27_000  # Per core, so that the others have work while one plays the longest episode.

Result = TypeVar("Result")
Played = Iterator[tuple[int, Replayed]]  # Episodes of one shard, each with its number, in order.
_Logs = dict[int, Replayed]
_States = dict[int, bytes]  # Where each emulator stands, in this ale-py's format.


class _Task(NamedTuple):
    shard: Shard
    steps: int
    result: Callable[[], _Logs]


class Replayer:
    """Plays a run's episodes again in worker processes. Get one from `replaying`."""

    def __init__(self, run: Run, workers: Workers, view: View | None = None):
        self.folder, manifest = run
        self.shards = [Shard(self.folder, manifest, info) for info in manifest.shards]
        self._spec, self._workers, self._view = manifest.environment, workers, view
        self._remembers = False  # Whether an episode has been found to depend on earlier ones.
        # How many shards were last played in order, and the states then.
        self._reached: tuple[int, _States] = 0, {}

    def play(self, wanted: Iterable[tuple[Shard, Collection[int]]]) -> Iterator[tuple[Shard, Played]]:
        """Plays these episodes of these shards again. It plays ahead into the next shards, so that no core waits."""
        for shard, tasks in itertools.groupby(_ahead(self._tasks(wanted)), lambda task: task.shard):
            yield shard, (episode for task in tasks for episode in task.result().items())

    def check_wanted(self) -> None:
        """Ends work that waits for something else in a thread, once Ctrl-C or an error has ended the workers."""
        if self._workers.is_closed:
            raise CancelledError

    def _tasks(self, wanted: Iterable[tuple[Shard, Collection[int]]]) -> Iterator[_Task]:
        for shard, numbers in wanted:
            try:
                scripts = read_scripts(shard.unloaded())
                check_playable(self._spec)
                if scripts[0].start is None:
                    yield self._without_states(shard, scripts, numbers)
                    continue
                for group in _groups({number: scripts[number] for number in sorted(numbers)}):
                    yield _Task(shard, _steps(group.values()), self._submit(group).result)
            except UserError as error:
                # It is raised once the shards before this one are done.
                failed: Future[_Logs] = Future()
                failed.set_exception(error)
                yield _Task(shard, 0, failed.result)
                return

    def _submit(self, scripts: Mapping[int, Script]) -> Future[_Logs]:
        return self._workers.submit(play_each, self._spec, scripts, self._view)

    def _without_states(self, shard: Shard, scripts: Sequence[Script], numbers: Collection[int]) -> _Task:
        # Where episodes have no checksums of their own, only the whole shard can show that they came out right.
        tried = sorted(numbers) if shard.running_checksums else range(len(scripts))
        plain = {number: scripts[number]._replace(start=POWER_ON) for number in tried}
        futures = [] if self._remembers else list(map(self._submit, _groups(plain)))

        def result() -> _Logs:
            if not self._remembers:
                played = (episode for future in futures for episode in future.result().items())
                try:
                    logs = dict(checked(shard.unloaded(), played))
                except NotReproduced:
                    self._remembers = True
            if self._remembers:
                for future in futures:
                    future.cancel()
                logs = self._after_earlier(shard)
            return {number: logs[number] for number in sorted(numbers)}

        return _Task(shard, _steps(plain.values()), result)

    def _after_earlier(self, shard: Shard) -> _Logs:
        """Plays a shard in order, after those before it. The cache keeps the states after each, for a resume."""
        place = [own.info for own in self.shards].index(shard.info)
        first, states = next(filter(None, map(self._states_before, range(place, -1, -1))))
        for number in range(first, place + 1):
            logs, states = self._in_order(read_scripts(self.shards[number].unloaded()), states)
            self._reached = number + 1, states
            with contextlib.suppress(UserError):  # They only save time.
                ShardCache(self.shards[number]).write(
                    self._states_name(number + 1), msgspec.msgpack.encode(states)
                )
        return logs

    def _states_before(self, place: int) -> tuple[int, _States] | None:
        if place in (0, self._reached[0]):
            return self._reached if place else (0, {})
        saved = ShardCache(self.shards[place - 1]).read(self._states_name(place))
        return (place, msgspec.msgpack.decode(saved, type=_States)) if saved else None

    def _states_name(self, shards: int) -> str:
        history = self.shards[0].manifest.checksum_of_shards(shards)
        return f"states.{history:08x}.ale-py-{library_versions()['ale-py']}"

    def _in_order(self, scripts: Sequence[Script], states: _States) -> tuple[_Logs, _States]:
        """Plays a whole shard, with each emulator going on from its state. Also returns the states after it."""
        chains: dict[int, dict[int, Script]] = collections.defaultdict(dict)
        for number, script in enumerate(scripts):
            chain = chains[script.emulator]
            start = script.start or (None if chain else states.get(script.emulator))
            chain[number] = script._replace(start=start)
        tasks = {
            emulator: self._workers.submit(play_in_turn, self._spec, chain, self._view)
            for emulator, chain in chains.items()
        }
        logs = {number: log for task in tasks.values() for number, log in task.result()[0].items()}
        return logs, states | {emulator: task.result()[1] for emulator, task in tasks.items()}


def _steps(scripts: Iterable[Script]) -> int:
    return sum(len(script.actions) for script in scripts)


def _groups(scripts: Mapping[int, Script]) -> Iterator[dict[int, Script]]:
    group, steps = {}, 0
    for number, script in scripts.items():
        group[number], steps = script, steps + len(script.actions)
        if steps >= _STEPS_PER_TASK:
            yield group
            group, steps = {}, 0
    if group:
        yield group


def _ahead(tasks: Iterator[_Task]) -> Iterator[_Task]:
    """Takes each task some time before it yields it."""
    begun: collections.deque[_Task] = collections.deque()
    steps, most = 0, _STEPS_AHEAD * usable_cores()
    for task in tasks:
        begun.append(task)
        steps += task.steps
        while steps - begun[0].steps > most:
            steps -= begun[0].steps
            yield begun.popleft()
    yield from begun


@contextlib.contextmanager
def replaying(run: Run, named: PathLike, trust: bool, view: View | None = None) -> Iterator[Replayer]:
    """Yields a run's replayer. It imports any module that the environment needs.

    Code inside the run's folder, or inside the folder that the user `named`, runs only with `trust`.
    """
    guard = ImportGuard([named_folder(named), run[0].root], trust)
    with guard.importing(gym_modules(run[1].environment)), Workers(usable_cores()) as workers:
        yield Replayer(run, workers, view)


def replay_each(
    runs: Sequence[Run],
    work: Callable[[Replayer], Result],
    named: PathLike | None = None,
    trust: bool = False,
) -> Iterator[Result]:
    """Yields the result of `work` on each run's replayer. `named` and `trust` are those of `replaying`.

    A run that is played in order uses only a core for each of its emulators. So such runs are played side by side.
    """
    for is_narrow, group in itertools.groupby(runs, _may_leave_cores_idle):
        if is_narrow:
            # The workers end first, which ends the threads.
            with ThreadPoolExecutor(usable_cores()) as threads, Workers(usable_cores()) as workers:
                replayers = (Replayer(run, workers) for run in group)
                tasks = [threads.submit(contextvars.copy_context().run, work, one) for one in replayers]
                try:
                    yield from (task.result() for task in tasks)
                finally:
                    threads.shutdown(wait=False, cancel_futures=True)
            continue
        for run in group:
            with replaying(run, named or run[0].root, trust) as replayer:
                result = work(replayer)
            yield result


def _may_leave_cores_idle(run: Run) -> bool:
    manifest = run[1]
    versions = (stretch.platform.versions.get("ale-py") for stretch in manifest.stretches())
    return manifest.num_envs < usable_cores() and not all(
        can_restore(manifest.environment, v) for v in versions
    )
