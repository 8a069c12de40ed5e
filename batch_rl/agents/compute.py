"""Which code computes, and how arrays reach it."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from batch_rl.errors import UserError
from batch_rl.kernels.paths import resolve_path
from batch_rl.system.arrays import Array

ComputePath = Literal["auto", "sparse", "xla", "accelerator"]


@dataclass(frozen=True)
class Compute:
    path: str  # "sparse", "xla" or "accelerator".
    note: str | None = None  # Why a slower path was taken, and the fix.

    @property
    def accelerator(self) -> bool:
        return self.path == "accelerator"

    @property
    def kernels(self) -> str:
        return "sparse" if self.path == "sparse" else "xla"

    def to_device(self, arrays: Any) -> Any:
        # A jitted call on the CPU takes numpy arrays faster than device_put does.
        return jax.device_put(arrays) if self.accelerator else arrays

    def to_host(self, array: jax.Array) -> Array:
        return jax.device_get(array) if self.accelerator else np.asarray(array)


def choose_compute(requested: ComputePath) -> Compute:
    # On a CPU the loop needs each result at once, so handing calls to another thread only adds wake-ups.
    # This takes effect only if JAX has not started yet, and changes no result.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    try:
        backend = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # It asserts if JAX_PLATFORMS leaves it no device.
        reason = str(error) or "it found none of the devices in JAX_PLATFORMS"
        raise UserError(
            f"JAX could not start: {reason}. To run on the CPU, set JAX_PLATFORMS=cpu."
        ) from error
    if requested == "accelerator" or (requested == "auto" and backend != "cpu"):
        return Compute("accelerator")
    return Compute(*resolve_path(requested))
