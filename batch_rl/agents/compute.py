"""Chooses how a run computes: on which path, at what precision, and whether deterministically."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax

from batch_rl.errors import UserError
from batch_rl.frames.native import slowness_note
from batch_rl.kernels import native
from batch_rl.kernels.calls import use_path
from batch_rl.system.gpus import find_gpus, prefers_cpu, refuse_fallback

ComputePath = Literal["auto", "sparse", "xla", "accelerator"]
Precision = Literal["float32", "tensorfloat32", "bfloat16", "highest", "high", "default"]  # JAX's names.

# XLA's CPU back end hands even tiny operations to other threads, and waking one takes longer than they do. These keep
# them on the calling thread. Large products and convolutions still use all cores.
_ONE_THREAD = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# By default XLA leaves convolutions out of its command buffers, records no sequence of fewer than five kernels, and
# runs a buffer's kernels one after another.
_COMMAND_BUFFERS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


@dataclass(frozen=True)
class Compute:
    """How a run's networks are computed.

    The *path* is "sparse" for the C++ CPU kernels, "xla" for plain JAX with one update per call, or
    "accelerator" for plain JAX with several updates per call, which suits a GPU.
    """

    path: str
    note: str | None = None  # Why a slower path was taken, and the fix.
    precision: str = "float32"  # Of the products in convolutions and dense layers. A CPU always uses float32.
    deterministic: bool = True  # Whether a GPU must give the same bits each time. A CPU always does.
    command_buffers: bool = False  # Whether a GPU's CUDA graphs hold all kernels, and run them side by side.
    threads: int | None = None  # The most that the CPU kernels use. None means one per core.

    @property
    def accelerator(self) -> bool:
        return self.path == "accelerator"

    @property
    def pins_memory(self) -> bool:
        """Whether the arguments and results of each step go through pinned memory. See `_pinned.py`."""
        return self.accelerator and jax.default_backend() == "gpu"

    def jit(self, function: Callable[..., Any], *, is_light: bool = False, **options: Any) -> Any:
        """Calls `jax.jit` with this determinism setting. Unlike XLA_FLAGS, that works even after JAX has started.

        `is_light` says that the CPU kernels do nearly all of the function's work.
        """
        compiler_options: dict[str, Any] = {"xla_gpu_deterministic_ops": self.deterministic}
        # Later versions take cuBLAS by themselves. This one takes untuned kernels, some of which fail to compile.
        if self.deterministic and jax.__version_info__ < (0, 11):
            compiler_options["xla_gpu_enable_triton_gemm"] = False
        if self.command_buffers:
            compiler_options |= _COMMAND_BUFFERS
        # Where a CPU stands in for an accelerator, its other cores are the emulators'.
        if (is_light or self.accelerator) and jax.default_backend() == "cpu":
            compiler_options |= _ONE_THREAD
        return jax.jit(function, compiler_options=compiler_options, **options)

    def limited(self, threads: int | None) -> int | None:
        """Returns the lower of `threads` and its own limit, or None if there is neither."""
        return min(filter(None, (threads, self.threads)), default=None)

    @contextlib.contextmanager
    def tracing(self, threads: int | None) -> Iterator[None]:
        """Networks that are traced inside the block use this path and precision. `threads` limits the CPU kernels."""
        with use_path(self.path, self.limited(threads)), jax.default_matmul_precision(self.precision):
            yield


def choose_compute(
    requested: ComputePath,
    precision: Precision | None = None,
    deterministic: bool | None = None,
    command_buffers: bool = False,
    threads: int | None = None,
) -> Compute:
    """Resolves the `Runner` settings for the devices that JAX finds.

    If `precision` or `deterministic` is None, it follows JAX's own configuration or XLA_FLAGS. Where those say
    nothing, the run uses float32 and is deterministic.
    """
    # On a CPU the loop needs each result at once, so handing calls to another thread only adds wake-ups.
    # This takes effect only if JAX has not started yet, and changes no result.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    try:
        backend = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # It asserts if JAX_PLATFORMS leaves it no device.
        reason = str(error) or "it found none of the devices in JAX_PLATFORMS"
        raise UserError(f"JAX could not start: {reason}. For the CPU, set JAX_PLATFORMS=cpu.") from error
    platforms = map(jax.config.values.get, ("jax_platforms", "jax_platform_name"))
    if backend == "cpu" and requested != "sparse" and not prefers_cpu(*platforms):
        refuse_fallback(find_gpus())
    path, note = _choose_path(requested, backend)
    if deterministic is None:
        flags = os.environ.get("XLA_FLAGS", "").lower()
        deterministic = not re.search("xla_gpu_deterministic_ops=(false|0)", flags)
    precision = precision or jax.config.values["jax_default_matmul_precision"] or "float32"
    return Compute(path, note or slowness_note(), precision, deterministic, command_buffers, threads)


def _choose_path(requested: ComputePath, backend: str) -> tuple[str, str | None]:
    """Returns the path to use, and a note if that is a fallback."""
    if requested in ("xla", "accelerator"):
        return requested, None
    if backend != "cpu":
        if requested == "sparse":
            raise UserError(
                f"The sparse path runs on the CPU, but JAX uses the {backend}. Choose 'auto', or set JAX_PLATFORMS=cpu."
            )
        return "accelerator", None
    try:
        native.load()
    except native.Unavailable as error:
        if requested == "sparse":
            raise
        return "xla", f"Using plain XLA, whose updates take about five times as long. {error}"
    return "sparse", None
