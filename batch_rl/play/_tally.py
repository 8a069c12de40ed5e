"""Counts an evaluation's steps and episodes, and says when each emulator stops.

Groups of emulators run at their own pace, on threads. When an episode ends, its group waits for the others to get as
far. So the result is that of all the emulators stepping together, and never depends on timing.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Played:
    score: float = 0.0
    length: int = 0
    trace: int = 0  # A running checksum of the episode's frames.


class Tally:
    """Lets new episodes start until `steps` steps have been played and `episodes` episodes have started."""

    def __init__(self, groups: Sequence[range], steps: int, episodes: int):
        self._steps, self._episodes = steps, episodes
        self._playing = [len(group) for group in groups]
        self._ticks = [0] * len(groups)  # How many steps each group's emulators have taken together.
        self._started = sum(self._playing)
        self._steps_of_stopped = 0
        self._changed = threading.Condition()
        self.finished: list[Played] = []  # Ordered by the step at which they ended, and then by emulator.
        self.played = 0
        self.abandoned = False

    def step(self, group: int, ended: dict[int, Played]) -> list[int]:
        """Counts one step of a group, and the episodes that it `ended`. Returns the emulators that must stop."""
        stopping = []
        with self._changed:
            tick = self._ticks[group] + 1
            self.played += self._playing[group]
            if ended:
                self._changed.wait_for(lambda: self.abandoned or self._is_turn_of(group, tick))
            for emulator, episode in ended.items():
                self.finished.append(episode)
                if (
                    self._steps_of_stopped + tick * sum(self._playing) < self._steps
                    or self._started < self._episodes
                ):
                    self._started += 1
                else:
                    stopping.append(emulator)
                    self._playing[group] -= 1
                    self._steps_of_stopped += tick
            self._ticks[group] = tick
            self._changed.notify_all()
        return stopping

    def abandon(self) -> None:
        with self._changed:
            self.abandoned = True
            self._changed.notify_all()

    def _is_turn_of(self, group: int, tick: int) -> bool:
        return all(
            (ticks + 1, other) >= (tick, group)
            for other, ticks in enumerate(self._ticks)
            if self._playing[other]
        )
