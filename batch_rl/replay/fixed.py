"""Fixed replay: batches from a dataset that no longer changes."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar
from batch_rl.dataset.reader import Dataset, step_index
from batch_rl.frames.tiles import NoRoom
from batch_rl.replay.device import DeviceFrames, check_images, streaming_note
from batch_rl.replay.source import Draw
from batch_rl.sampling.gather import Gather
from batch_rl.sampling.index import Preload
from batch_rl.sampling.plan import consecutive, plan_transitions
from batch_rl.sampling.tile_store import FrameIds
from batch_rl.system.arrays import Array
from batch_rl.system.machine import spare_memory
from batch_rl.system.signals import StopFlag


class FixedReplay:
    """A batch source that samples uniformly from all of a dataset's steps."""

    def __init__(self, agent: Agent, data: Dataset):
        self._agent = agent
        self._index = step_index(data)
        self._device: tuple[FrameIds, DeviceFrames] | None = None

    def draw(self, rng: np.random.Generator, batches: int, horizon: int | None = None) -> Draw:
        agent, index, horizon = self._agent, self._index, horizon or self._agent.update_horizon
        positions = index.draw(rng, batches * agent.batch_size)
        if not self._device:
            return Draw(index.gather(positions, horizon, agent.gamma))
        (ids, frames), found = self._device, index.find(positions, horizon)
        numbers = consecutive(
            ids.first(found.shard, found.episode) + found.step, index.shards.spec.stack_size
        )
        return Draw(Gather(plan_transitions(found.steps, numbers, horizon, agent.gamma)), frames=frames)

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
            if device_budget and self._upload(device_budget, on_progress):
                return
            if note := self._index.load(preload, on_progress):
                say(f"Note: {note}")

    def _upload(self, budget: float, on_progress: Callable[[float], None]) -> bool:
        try:
            check_images(self._index.shards.spec)
            budget = min(budget, spare_memory())  # The frames pass through the host.
            store = self._index.decode(budget, on_progress, must_repeat=True)
            self._device = store.ids, DeviceFrames.upload(store.frames)
        except NoRoom as reason:
            say(streaming_note(reason))
        return self._device is not None
