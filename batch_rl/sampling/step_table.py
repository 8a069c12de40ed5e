"""Works out the n-step transitions of a whole batch at once, from a table with a row per step.

Frames appear here only as ids. `Gather` gives the same transitions with the frames themselves, one at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batch_rl.sampling.gather import Transitions
from batch_rl.storage.episode import BlockEpisode
from batch_rl.system.arrays import Array

_GOES_ON, _TERMINAL, _TRUNCATED = range(3)


class StepTable(NamedTuple):
    """The action, reward and ending of each step, in arrays that are used as a ring buffer."""

    action: Array  # int32
    reward: Array  # float32
    ending: Array  # int8: whether the episode ends with this step, and how.
    stride: int  # How many rows lie from a step to its episode's next. It is above 1 if emulators are interleaved.

    @classmethod
    def empty(cls, rows: int, stride: int = 1) -> "StepTable":
        return cls(np.zeros(rows, np.int32), np.zeros(rows, np.float32), np.zeros(rows, np.int8), stride)

    def put(self, rows: Array, episode: BlockEpisode, first: int) -> None:
        """Fills these rows with an episode's steps, from step `first` on."""
        stop = first + len(rows)
        self.action[rows], self.reward[rows] = episode.actions[first:stop], episode.rewards[first:stop]
        self.ending[rows] = _GOES_ON
        if episode.ended and stop == episode.length:
            self.ending[rows[-1]] = _TRUNCATED if episode.truncated else _TERMINAL

    def make_terminal(self, rows: Array) -> None:
        self.ending[rows] = _TERMINAL

    def transitions(
        self, rows: Array, horizon: int, gamma: float, frame_ids: Callable[[Array], Array]
    ) -> Transitions:
        """Returns the transitions that begin at these rows, with ids (B, W) in place of their frames.

        `frame_ids` gives the ids (B, stack_size + 1) of each row's state and of the frame that follows it.
        """
        ids, last, reward = frame_ids(rows), rows, self.reward[rows]
        discount = np.full(len(rows), gamma, np.float32)
        if horizon > 1:
            total = reward.astype(np.float64)
            for k in range(1, horizon):
                if not (going := self.ending[last] == _GOES_ON).any():
                    break
                last = (last + going * self.stride) % len(self.ending)
                total[going] += self.reward[last[going]].astype(np.float64) * gamma**k
                discount[going] = gamma ** (k + 1)
            ids = np.concatenate([ids[:, :-1], frame_ids(last)[:, 1:]], axis=1)
            reward = total.astype(np.float32)
        ending = self.ending[last]
        return Transitions(
            ids, self.action[rows], reward, discount, ending == _TERMINAL, ending == _TRUNCATED
        )
