"""The driver: a pool of emulators, a player that chooses their actions, and a listener that hears of each step.

In one *tick*, every emulator takes one step. An emulator begins its next episode as soon as one ends. If that episode
is not wanted yet, the emulator *rests* at its first frame while the others play on.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from batch_rl.envs.board import IDLE, Board, Commands, Report
from batch_rl.envs.pool import Pool
from batch_rl.play.randomness import RandomNumbers
from batch_rl.system.arrays import Array, aligned_empty


class Observation:
    """What a player sees before a step. Each array has an entry per emulator, and is valid until that step."""

    def __init__(self, board: Board):
        self._board, spec = board, board.spec
        self._states = aligned_empty(
            (board.size, spec.stack_size, *spec.observation_shape), spec.observation_dtype
        )
        self.youngest = 0  # No episode has taken fewer steps.
        self.resting: set[int] = set()  # These emulators' actions are ignored.

    @property
    def tick(self) -> int:
        """How many ticks the emulators have finished."""
        return self._board.tick

    @property
    def frames(self) -> Array:
        """The newest frame of each state. It stays valid for as long as it is part of one."""
        return self._board.frames[self._board.tick]

    @property
    def ages(self) -> Array:
        """How many steps the episode has taken."""
        return self._board.slots[self._board.tick]["age"]

    @property
    def states(self) -> Array:
        """Stacks of the newest frames, oldest first. Those before an episode's first are blank."""
        states, board = self._states, self._board
        stack = board.spec.stack_size
        if board.size == 1 and min(self.youngest, board.tick % board.frames.length) >= stack - 1:
            return board.frames.last(stack, board.tick).reshape(states.shape)  # They lie in a row already.
        for back in range(stack):
            states[:, -1 - back] = board.frames[board.tick - back]
            if back > self.youngest:
                states[self.ages < back, -1 - back] = 0
        return states

    @property
    def is_first(self) -> Array:
        """Whether the episode has yet to take its first step."""
        return self.ages == 0

    @property
    def rewards(self) -> Array:
        """The unclipped reward of the step that led to this state, which is 0 in an episode's first."""
        return np.where(self.is_first, 0.0, self._board.slots[self.tick]["raw_reward"])

    @property
    def lives(self) -> Array:
        """The lives that are left, which are 0 in a game that has none."""
        return self._board.slots[self.tick]["next_lives"]

    @property
    def lost_life(self) -> Array:
        """Whether the emulator's last step cost a life, even if that step also ended its episode."""
        return self._board.slots[self.tick]["lost_life"]


Choice = tuple[list[int], list[float]]  # Each emulator's action, and the probability that it had.
Player = Callable[[Observation, RandomNumbers], Choice]


class Start(NamedTuple):
    """The beginning of an episode."""

    emulator: int
    state: bytes  # The emulator's state before the reset, or the reset's seed.
    noops: int
    lives: int


class Listener(Protocol):
    """Whatever keeps a record of the play. It finds the newest steps and frames on the `board`."""

    def begin(self, board: Board, start: Start) -> None: ...

    def add(self, board: Board, report: Report, resting: Collection[int]) -> None:
        """Takes a tick, in which the `resting` emulators took no step. Its `starts` tell whose episode it ended."""


class Quota:
    """The rule for when to stop: episodes begin until `steps` steps are played and `episodes` episodes have begun.

    Every episode that begins is played out. Short episodes end first, so cutting the others off would leave an unfair
    sample of the policy's play.
    """

    def __init__(self, emulators: int, steps: int, episodes: int = 0):
        self._steps, self._episodes = steps, episodes
        self._playing = self._begun = emulators
        self._steps_of_resting = 0

    def must_rest(self, ticks: int, ended: list[int]) -> list[int]:
        """Takes the emulators whose episodes `ended` after so many `ticks`. Returns those that get no other."""
        resting = []
        for emulator in ended:
            if self._steps_of_resting + ticks * self._playing < self._steps or self._begun < self._episodes:
                self._begun += 1
            else:
                resting.append(emulator)
                self._playing -= 1
                self._steps_of_resting += ticks
        return resting


StopRule = Callable[[int, list[int]], list[int]]  # `Quota.must_rest`, or a wrapper of it.


class Driver:
    """Call `reset`, and then `play`. To work while the emulators run, call `act` and `receive` for each tick instead.

    `lap` is told what the time since its last call was spent on.
    """

    def __init__(
        self, pool: Pool, player: Player, listener: Listener, lap: Callable[[str], None] = lambda _: None
    ):
        self.pool, self._player, self._listener, self._lap = pool, player, listener, lap
        self.observation = Observation(pool.board)

    def reset(self, seeds: Array, starts: dict[int, bytes] | None = None) -> None:
        """Begins an episode on every emulator: a new one, or the one that once began at its entry of `starts`."""
        self._begin(self.pool.reset(seeds, starts))

    def play(self, randomness: Iterator[RandomNumbers], must_rest: StopRule) -> Iterator[int]:
        """Wakes every emulator, and plays until all rest. After each tick it yields the steps played so far."""
        self.rest_only(())
        resting, steps = self.observation.resting, 0
        for ticks in itertools.count(1):
            steps += self.pool.size - len(resting)
            self.act(next(randomness))
            resting.update(must_rest(ticks, self.receive()))
            yield steps
            if self.all_rest:
                return

    @property
    def all_rest(self) -> bool:
        return len(self.observation.resting) == self.pool.size

    def rest_only(self, emulators: Collection[int]) -> None:
        """Lets these emulators rest, and wakes the others. Each must be at the start of an episode to rest."""
        self.observation.resting = set(emulators)

    def act(self, numbers: RandomNumbers) -> None:
        """Asks the player for its actions, and starts a tick with them."""
        choice = self._player(self.observation, numbers)
        self._lap("acting")
        self.send(choice, numbers.stuck, numbers.seeds)

    def send(self, choice: Choice, stuck: list[int], seeds: list[int]) -> None:
        """Starts a tick with these actions."""
        actions, probabilities = choice
        for emulator in self.observation.resting:
            actions[emulator] = IDLE
        self.pool.send(Commands(actions, probabilities, stuck, seeds, {}))
        self._lap("emulating")

    def receive(self) -> list[int]:
        """Waits for the emulators. Returns those whose episode has ended, each of which has begun another."""
        report = self.pool.receive()
        self._lap("emulating")
        observation = self.observation
        observation.youngest = 0 if observation.resting else observation.youngest + 1
        self._listener.add(self.pool.board, report, observation.resting)
        return self._begin(report.starts) if report.starts else []

    def _begin(self, starts: dict[int, bytes]) -> list[int]:
        pool, lives = self.pool, self.observation.lives
        self.observation.youngest = 0
        for i in sorted(starts):
            self._listener.begin(pool.board, Start(i, starts[i], pool.noops(i), lives.item(i)))
        return sorted(starts)
