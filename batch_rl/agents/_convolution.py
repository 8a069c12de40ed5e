"""The Nature torso's convolution. On a GPU it is one matrix product over the image's patches.

cuDNN's deterministic float32 kernels suit large images. On a batch of 32 Atari frames they leave most of a GPU idle.
"""

import jax
import jax.numpy as jnp


def convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: str) -> jax.Array:
    """Convolves images (B, height, width, channels) with a square kernel (side, side, channels, features).

    `padding` is "SAME" or "VALID", and the stride must divide the kernel's side.
    """
    if jax.default_backend() == "gpu":
        return as_product(x, kernel, stride, padding)
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def as_product(x: jax.Array, kernel: jax.Array, stride: int, padding: str) -> jax.Array:
    """Does what `convolve` does, with slices and a product.

    Each square of `stride` pixels first becomes one position with more channels. A patch is then a few slices with no
    stride, whose gradients need no scatter.
    """
    side, features, sizes = len(kernel), kernel.shape[-1], x.shape[1:3]
    pads = jax.lax.padtype_to_pads(sizes, (side, side), (stride, stride), padding)
    height, width = outputs = [
        (n + sum(pad) - side) // stride + 1 for n, pad in zip(sizes, pads, strict=True)
    ]
    # Padding after the image is negative where no patch reaches its last pixels.
    exact = [
        (before, (out - 1) * stride + side - n - before, 0)
        for out, n, (before, _) in zip(outputs, sizes, pads, strict=True)
    ]
    x = _squares(jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *exact, (0, 0, 0)]), stride)
    shifts = range(side // stride)
    patches = jnp.concatenate([x[:, i : i + height, j : j + width] for i in shifts for j in shifts], axis=-1)
    weights = _squares(kernel.reshape(1, side, side, -1), stride).reshape(-1, features)
    return (patches.reshape(-1, len(weights)) @ weights).reshape(len(x), height, width, features)


def _squares(x: jax.Array, side: int) -> jax.Array:
    """Turns (B, height, width, channels) into (B, height / side, width / side, side * side * channels)."""
    batch, height, width, channels = x.shape
    squares = x.reshape(batch, height // side, side, width // side, side, channels).swapaxes(2, 3)
    return jax.lax.collapse(squares, 3)
