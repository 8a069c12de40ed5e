"""Fixed replay: batches from a dataset that no longer changes."""

from collections.abc import Callable

import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar, progress
from batch_rl.dataset.reader import Dataset, step_index
from batch_rl.frames.tiles import NoRoom
from batch_rl.replay.device import DeviceFrames, check_images, streaming_note
from batch_rl.replay.source import BatchSource, Draw
from batch_rl.sampling.gather import Gather
from batch_rl.sampling.index import Preload
from batch_rl.sampling.plan import consecutive, plan_transitions
from batch_rl.sampling.tile_store import FrameIds
from batch_rl.system.machine import spare_memory
from batch_rl.system.signals import StopFlag


class FixedReplay(BatchSource):
    """A batch source that samples uniformly from all of a dataset's steps.

    Unless the frames are on the device, `preload` says where they are: "decoded" keeps them in memory as tiles, True
    keeps the compressed shards in memory, and False reads the files. So do the others if memory is too small.
    """

    def __init__(self, agent: Agent, data: Dataset, preload: Preload = False):
        self._agent, self._preload = agent, preload
        self._index = step_index(data)
        self._device: tuple[FrameIds, DeviceFrames] | None = None

    def draw(self, rng: np.random.Generator, batches: int, horizon: int | None = None) -> Draw:
        agent, index, horizon = self._agent, self._index, horizon or self._agent.update_horizon
        positions = index.draw(rng, batches * agent.batch_size)
        if not self._device:
            return Draw(index.gather(positions, horizon, agent.gamma))
        (ids, frames), found = self._device, index.find(positions, horizon)
        first = ids.first(found.shard, found.episode) + found.step
        numbers = consecutive(first, index.shards.spec.stack_size)
        return Draw(Gather(plan_transitions(found.steps, numbers, horizon, agent.gamma)), frames.lookup)

    def load(self, device_bytes: float, stop: StopFlag) -> None:
        def on_progress(share_done: float) -> None:
            stop.check()
            progress(share_done, "decoding the data")

        self._index.make_frames(stop.check)
        with ProgressBar():
            if device_bytes and self._upload(device_bytes, on_progress):
                return
            if note := self._index.load(self._preload, on_progress):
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
