"""Wraps the C++ kernels as JAX functions. Each one calls a handler in csrc/handlers.cc."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batch_rl.kernels import native
from batch_rl.system.machine import reuse_large_blocks

CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, window, stride
FEATURES = 512
DENSE_KERNEL, DENSE_BIAS = 3, 7  # Their positions among the leaves of `Weights`.

_ALL_THREADS = 2**31 - 1
_path = contextvars.ContextVar("compute_path", default=("xla", _ALL_THREADS))


@contextlib.contextmanager
def use_path(path: str, threads: int | None = None) -> Iterator[None]:
    """Torsos that are traced inside the block run on the kernels if `path` is "sparse", and otherwise on plain JAX.

    `threads` limits the kernels. Neither is in JAX's cache keys, so a jitted function keeps its first trace's.
    """
    token = _path.set((path, threads or _ALL_THREADS))
    try:
        yield
    finally:
        _path.reset(token)


def on_sparse_path() -> bool:
    return _path.get()[0] == "sparse"


class Weights(NamedTuple):
    """The torso's float32 parameters in Flax's layout: three convolutions, then the dense layer."""

    kernels: tuple[jax.Array, ...]
    biases: tuple[jax.Array, ...]
    norms: tuple[jax.Array, ...] = ()  # With layer normalisation: each convolution's scale, then its bias.

    @classmethod
    def from_leaves(cls, leaves: Sequence[jax.Array]) -> "Weights":
        return cls(tuple(leaves[:4]), tuple(leaves[4:8]), tuple(leaves[8:]))

    def joined_norms(self) -> jax.Array:
        """Returns `norms` as the kernels take them: in one array, which may be empty."""
        return jnp.concatenate(self.norms) if self.norms else jnp.zeros(0, jnp.float32)


class Layout(NamedTuple):
    """The shape of the images, and the kind of torso."""

    batch: int
    planes: int
    height: int
    width: int
    padded: bool = True
    # Whether layers are normalised. If so, the kernels return the dense layer's output before its normalisation
    # and ReLU, and `NatureTorso` applies those.
    normalized: bool = False
    motion_gain: float | None = None  # See `NatureTorso`.
    dense: bool = True  # If False, the dense kernel has no rows, and the features are the last convolution's.
    first_plane: int = 0  # The images may have other planes before and after those that are read.

    @property
    def native(self) -> tuple[int, ...]:
        """The fields that the library knows of."""
        return self.batch, self.planes, self.height, self.width, self.padded, self.normalized

    def planes_of(self, images: jax.Array) -> jax.Array:
        return images[:, self.first_plane : self.first_plane + self.planes]

    def first_kernel(self, kernel: Any) -> Any:
        """Applies `motion_gain` to the first convolution's stored kernel, and returns the kernel to convolve with.

        The map is linear and symmetric, so it also turns that kernel's gradient into the stored kernel's.
        """
        if self.motion_gain is None:
            return kernel
        still = kernel.mean(axis=2, keepdims=True)
        return self.motion_gain * (kernel - still) + still - still.mean(axis=(0, 1), keepdims=True)

    @property
    def activations(self) -> int:
        """How many numbers the last convolution makes of one image."""
        sides = [self.height, self.width]
        for _, window, stride in CONVOLUTIONS:
            sides = [(side - (1 if self.padded else window)) // stride + 1 for side in sides]
        return sides[0] * sides[1] * CONVOLUTIONS[-1][0]

    @property
    def kernel_shapes(self) -> list[tuple[int, ...]]:
        planes = [self.planes, *(channels for channels, _, _ in CONVOLUTIONS)]
        shapes = [(window, window, planes[i], out) for i, (out, window, _) in enumerate(CONVOLUTIONS)]
        return [*shapes, (self.activations if self.dense else 0, FEATURES)]


def _checked(layout: Layout, weights: Weights, images: jax.Array) -> list[jax.Array]:
    """Returns the weights as the forward handlers take them. The native code trusts their shapes."""
    kernels = layout.kernel_shapes
    norms = [shape[-1:] for shape in kernels[:-1] for _ in range(2 * layout.normalized)]
    expected = [*kernels, *(shape[-1:] for shape in kernels), *norms]
    found = [array.shape for array in itertools.chain(*weights)]
    if found != expected or layout.planes_of(images).shape != layout[:4]:
        raise ValueError(f"Images of shape {images.shape} need weights of shapes {expected}, not {found}.")
    first, *others = weights.kernels
    joined_norms = [weights.joined_norms()] if norms else []
    return [layout.first_kernel(first), *others, *weights.biases, *joined_norms]


def _options(layout: Layout) -> dict[str, Any]:
    return {
        "threads": np.int32(_path.get()[1]),
        "padded": layout.padded,
        "first_plane": np.int32(layout.first_plane),
    }


def forward(
    layout: Layout, weights: Weights, images: jax.Array, *, keep_tape: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the features of uint8 images (batch, planes, height, width), and the tape for `backward`."""
    parameters = _checked(layout, weights, images)
    tape_bytes = native.load().tape_bytes(layout.native) if keep_tape else 0
    reuse_large_blocks(2 * tape_bytes)  # XLA may put it in one block with the gradients and the images.
    results = (
        jax.ShapeDtypeStruct((len(images), FEATURES if layout.dense else layout.activations), jnp.float32),
        jax.ShapeDtypeStruct((tape_bytes,), jnp.uint8),
    )
    call = jax.ffi.ffi_call(native.FORWARD, results, vmap_method="sequential")
    features, tape = call(images, *parameters, **_options(layout))
    return features, tape


def act(
    layout: Layout, weights: Weights, images: jax.Array, memo: jax.Array, fresh: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the features of `forward` and a new memo. It recomputes only what differs from the memo's images.

    `fresh` must be true if the memo is empty, or was made with other weights.
    """
    parameters = _checked(layout, weights, images)
    assert layout.dense and memo.shape == (native.load().memo_bytes(layout.native),)
    results = (
        jax.ShapeDtypeStruct((len(images), FEATURES), jnp.float32),
        jax.ShapeDtypeStruct(memo.shape, memo.dtype),
    )
    call = jax.ffi.ffi_call(native.ACT, results, input_output_aliases={0: 1})
    features, memo = call(memo, fresh, images, *parameters, **_options(layout))
    return features, memo


def backward(
    layout: Layout, weights: Weights, features: jax.Array, tape: jax.Array, cotangent: jax.Array
) -> Weights:
    """Returns the weights' gradients, given `cotangent`, the gradient of the loss with respect to `features`.

    If the dense kernel has a non-finite weight, the dense bias's gradient holds a NaN.
    """
    norms = weights.joined_norms()
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (norms, *weights.kernels, *weights.biases)]
    call = jax.ffi.ffi_call(native.BACKWARD, results, vmap_method="sequential")
    sizes = {name: np.int32(getattr(layout, name)) for name in ("planes", "height", "width")}
    inputs = tape, features, cotangent, norms, *weights.kernels
    norms, first, *others = call(*inputs, **sizes, padded=layout.padded, threads=np.int32(_path.get()[1]))
    ends = list(itertools.accumulate(map(len, weights.norms)))
    return Weights.from_leaves([layout.first_kernel(first), *others, *jnp.split(norms, ends)[:-1]])
