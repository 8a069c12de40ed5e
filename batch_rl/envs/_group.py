"""The emulators that one process steps in turn, and whose frames it compresses."""

from collections.abc import Sequence

from batch_rl.envs.board import IDLE, RESET, Board, Commands, Report
from batch_rl.envs.emulator import Emulator
from batch_rl.frames.blocks import BLOCK_ROWS
from batch_rl.storage.compression import compress
from batch_rl.storage.episode import GOES_ON, TERMINAL, TRUNCATED, clipped


class Group:
    """Call `step` for each tick, and `compress_blocks` after it."""

    def __init__(self, board: Board, numbers: Sequence[int]):
        self._board, self._tick = board, 0
        self._emulators = {number: Emulator(board.spec) for number in numbers}
        self._compressed = dict.fromkeys(numbers, 0)  # How many rows of each emulator's episode have been.
        self._blocks: list[tuple[int, bytes]] = []

    def step(self, commands: Commands) -> Report:
        """Carries out the commands, and resets an emulator as soon as its episode ends."""
        actions, probabilities, stuck, seeds, starts = commands
        board, report = self._board, Report({}, self._blocks, {})
        slots, frames = board.slots[self._tick + 1], board.frames[self._tick + 1]
        for i, emulator in self._emulators.items():
            action, raw_reward, ending, lives = actions[i], 0.0, GOES_ON, emulator.lives()
            left = lives
            if action == IDLE:
                frames[i] = board.frames[self._tick][i]
            elif action != RESET:
                frames[i], raw_reward, ended, truncated = emulator.step(action, stuck[i])
                ending, left = TRUNCATED if truncated else TERMINAL if ended else GOES_ON, emulator.lives()
            if ending != GOES_ON and board.logs:
                self._compress(i, emulator.steps - 1, least=1)
                report.finals[i] = compress(frames[i : i + 1].data)
            if ending != GOES_ON or action == RESET:
                frames[i], report.starts[i] = emulator.reset(seeds[i], starts.get(i))
                self._compressed[i] = 0
            step = action, clipped(board.spec, raw_reward), ending
            now = emulator.steps, emulator.lives()
            slots[i] = step, probabilities[i], stuck[i], raw_reward, left, left < lives, *now
        self._tick, self._blocks = self._tick + 1, []
        return report

    def compress_blocks(self) -> None:
        """Compresses the blocks that are full, for the next tick's report. A worker has time for it between ticks."""
        if self._board.logs:
            for i, emulator in self._emulators.items():
                self._compress(i, emulator.steps, least=BLOCK_ROWS)

    def _compress(self, emulator: int, steps: int, least: int) -> None:
        """Compresses an episode's rows up to the frame after so many `steps`, while at `least` so many are left."""
        rows = steps + self._board.spec.stack_size
        while rows - (done := self._compressed[emulator]) >= least:
            block = self._board.block(emulator, self._tick - steps, done // BLOCK_ROWS)
            self._blocks.append((emulator, compress(block[: rows - done].data)))
            self._compressed[emulator] += BLOCK_ROWS
