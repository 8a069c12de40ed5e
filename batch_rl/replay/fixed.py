"""Fixed replay: batches from a dataset that no longer changes."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar
from batch_rl.dataset.reader import Dataset, Preload, step_index
from batch_rl.frames.tiles import NoRoom
from batch_rl.replay.device import DeviceFrames, check_images, streaming_note
from batch_rl.replay.source import Draw
from batch_rl.sampling.decoded import Decoded, decode
from batch_rl.sampling.gather import Gathered
from batch_rl.system.arrays import Array
from batch_rl.system.machine import spare_memory
from batch_rl.system.signals import StopFlag


class FixedReplay:
    """A batch source that samples uniformly from all of a dataset's steps."""

    def __init__(self, agent: Agent, data: Dataset):
        self._agent = agent
        self._spec = data.environment
        self._index = step_index(data)
        self._device: tuple[Decoded, DeviceFrames] | None = None

    def draw(self, rng: np.random.Generator, batches: int, horizon: int | None = None) -> Draw:
        agent, index, horizon = self._agent, self._index, horizon or self._agent.update_horizon
        positions = index.draw(rng, batches * agent.batch_size)
        if not self._device:
            return Draw(index.gather(positions, horizon, agent.gamma))
        decoded, frames = self._device
        rows = decoded.rows(*index.places(positions)[:3])
        return Draw(Gathered(decoded.transitions(rows, horizon, agent.gamma)), frames=frames)

    def take_losses(self, draw: Draw, losses: Sequence[jax.Array | Array]) -> None:
        """Does nothing, since uniform sampling does not depend on the losses."""

    def load(self, preload: Preload, device_budget: float, stop: StopFlag) -> None:
        """Puts the frames on the device if they fit in `device_budget` bytes.

        Otherwise `preload` decides: "decoded" keeps them in memory as tiles, True keeps the compressed shards
        in memory, and False reads from the files. So do the others, with a note, if memory is too small.
        """

        def on_progress(share_done: float) -> None:
            stop.check()
            bar.show(share_done, "decoding the data")

        with ProgressBar() as bar:
            self._load(preload, device_budget, on_progress)

    def _load(self, preload: Preload, device_budget: float, on_progress: Callable[[float], None]) -> None:
        if device_budget:
            try:
                self._device = self._upload(device_budget, on_progress)
                return
            except NoRoom as reason:
                say(streaming_note(reason))
        if note := self._index.load(preload, on_progress):
            say(f"Note: {note}")

    def _upload(self, budget: float, on_progress: Callable[[float], None]) -> tuple[Decoded, DeviceFrames]:
        check_images(self._spec)
        index = self._index
        budget = min(budget, spare_memory())  # The frames pass through the host.
        decoded = decode(index.shards, index.selection, budget, on_progress, must_repeat=True)
        frames = decoded.frames
        emptied = frames._replace(tiles=frames.tiles[:0].copy(), numbers=frames.numbers[:0].copy())
        return decoded._replace(frames=emptied), DeviceFrames.upload(frames)
