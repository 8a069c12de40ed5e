"""The driver: a pool of emulators, a player that chooses their actions, and a listener that hears of each step.

In one *tick*, every emulator takes one step. An emulator begins its next episode as soon as one ends. If that episode
is not wanted yet, the emulator *rests* at its first frame while the others play on.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from batch_rl.envs.pool import IDLE, Pool
from batch_rl.play.randomness import RandomNumbers
from batch_rl.system.arrays import Array, aligned_empty


class Observation:
    """What a player sees before a step. Each array has an entry per emulator, and is valid until that step."""

    def __init__(self, pool: Pool):
        self._pool, spec = pool, pool.spec
        shape = (pool.size, spec.stack_size, *spec.observation_shape)
        # A state is a stack of the newest frames, oldest first. Those before an episode's first are blank.
        self.states, self._spare = (aligned_empty(shape, spec.observation_dtype) for _ in range(2))
        self.resting: set[int] = set()  # These emulators' states mean nothing, and their actions are ignored.

    @property
    def is_first(self) -> Array:
        """Whether the episode has yet to take its first step."""
        return self._pool.is_first.copy()

    @property
    def rewards(self) -> Array:
        """The unclipped reward of the step that led to this state, which is 0 in an episode's first."""
        return np.where(self._pool.is_first, 0.0, self._pool.rewards)

    @property
    def lives(self) -> Array:
        """The lives that are left, which are 0 in a game that has none."""
        return np.where(self._pool.is_first, self._pool.first_lives, self._pool.lives)

    @property
    def lost_life(self) -> Array:
        """Whether the emulator's last step cost a life, even if that step also ended its episode."""
        return self._pool.lost_life

    def push_frames(self) -> None:
        self._spare[:, :-1], self._spare[:, -1] = self.states[:, 1:], self._pool.frames
        self.states, self._spare = self._spare, self.states

    def show_first_frame(self, emulator: int) -> None:
        self.states[emulator, :-1] = 0
        self.states[emulator, -1] = self._pool.first_frames[emulator]


Choice = tuple[list[int], list[float]]  # Each emulator's action, and the probability that it had.
Player = Callable[[Observation, RandomNumbers], Choice]


class Start(NamedTuple):
    """The beginning of an episode."""

    emulator: int
    state: bytes  # The emulator's state before the reset, or the reset's seed.
    noops: int
    frame: Array
    lives: int


class Tick(NamedTuple):
    """One step of every emulator."""

    actions: list[int]  # IDLE for an emulator that rested. Its other entries mean nothing.
    probabilities: list[float]
    stuck: list[int]
    rewards: list[float]
    lives: list[int]
    frames: Array  # After the step: the final frame, if the episode ended.
    ended: dict[int, bool]  # For each emulator whose episode ended: whether the time limit ended it.


class Listener(Protocol):
    """Whatever keeps a record of the play. The frames that it is given are valid only during the call."""

    def begin(self, start: Start) -> None: ...
    def add(self, tick: Tick) -> None: ...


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

    The listener hears of a tick during the next one, so that it never delays an action. It hears at once of a tick
    that ends an episode. `lap` is told what the time since its last call was spent on.
    """

    def __init__(
        self, pool: Pool, player: Player, listener: Listener, lap: Callable[[str], None] = lambda _: None
    ):
        self.pool, self._player, self._listener, self._lap = pool, player, listener, lap
        self.observation = Observation(pool)
        self._sent: tuple[Choice, Array]
        self._untold: Tick | None = None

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
        for emulator in self.observation.resting.difference(emulators):
            self.observation.show_first_frame(emulator)
        self.observation.resting = set(emulators)

    def act(self, numbers: RandomNumbers) -> None:
        """Asks the player for its actions, and starts a tick with them."""
        choice = self._player(self.observation, numbers)
        self._lap("acting")
        self.send(choice, numbers.stuck, numbers.seeds)

    def send(self, choice: Choice, stuck: Array, seeds: Array) -> None:
        """Starts a tick with these actions, and tells the listener of the last one while the emulators run."""
        actions = choice[0]
        for emulator in self.observation.resting:
            actions[emulator] = IDLE
        self.pool.send(actions, stuck, seeds)
        self._sent = choice, stuck
        self._lap("emulating")
        self.tell_listener()
        self._lap("logging")

    def receive(self) -> list[int]:
        """Waits for the emulators. Returns those whose episode has ended, each of which has begun another."""
        pool, (choice, stuck) = self.pool, self._sent
        starts = pool.receive()  # The emulator's saved state, for each episode that has just begun.
        self._lap("emulating")
        self.observation.push_frames()
        self._untold = Tick(
            *choice,
            stuck.tolist(),
            pool.rewards.tolist(),
            pool.lives.tolist(),
            self.observation.states[:, -1],  # The next tick overwrites the pool's own copy.
            {emulator: pool.truncated.item(emulator) for emulator in starts} if starts else {},
        )
        if not starts:
            return []
        self.tell_listener()
        self._begin(starts)
        return sorted(starts)

    def tell_listener(self) -> None:
        """Gives the listener the last tick, unless it has had it."""
        if tick := self._untold:
            self._untold = None
            self._listener.add(tick)

    def _begin(self, starts: dict[int, bytes]) -> None:
        pool = self.pool
        for i in sorted(starts):
            self.observation.show_first_frame(i)
            start = Start(i, starts[i], pool.noops(i), pool.first_frames[i], pool.first_lives.item(i))
            self._listener.begin(start)
