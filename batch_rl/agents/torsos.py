"""The shipped torsos, which turn states of images into features."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from batch_rl.agents._convolution import convolve
from batch_rl.agents.parts import Positive, Range, bindable
from batch_rl.errors import UserError
from batch_rl.kernels.calls import CONVOLUTIONS, FEATURES, Layout, Weights
from batch_rl.kernels.torso import fast_features

XAVIER = nn.initializers.xavier_uniform()
_LAYER_NAMES = ("Conv_0", "Conv_1", "Conv_2", "Dense_0")
_SMALLEST_UNPADDED = 36  # Pixels that one position of the last convolution sees.
_SMALLEST_SIDE = 20  # Smaller grids, such as a maze's cells, hold symbols more often than pixels.


def image_axis(frame_shape: Sequence[int]) -> int | None:
    """Returns the axis of a frame's height, which its width follows, or None if the frame is no image.

    For example, it is 1 for (4, 84, 84), 0 for (210, 160, 3), and None for (128,) and (7, 7, 3).
    """
    sides = {axis: min(frame_shape[axis : axis + 2]) for axis in range(len(frame_shape) - 1)}
    axis = max(sides, key=sides.__getitem__, default=None)
    return axis if axis is not None and sides[axis] >= _SMALLEST_SIDE else None


def _as_planes(states: jax.Array, torso: str) -> jax.Array:
    """Turns states (B, *frame, stack) into (B, height, width, channels * stack), or raises if they are no images."""
    if states.ndim == 4:
        return states
    if (axis := image_axis(states.shape[1:-1])) is None:
        raise UserError(
            f"{torso} takes frames, and these states have the shape {states.shape[1:]}. For other observations, "
            "drop Agent.torso and any bindings of a torso, such as those of quick.gin or expert.gin."
        )
    return jax.lax.collapse(jnp.moveaxis(states, (axis + 1, axis + 2), (1, 2)), 3)


@bindable
class NatureTorso(nn.Module):
    """The Nature DQN's torso: three convolutions and a dense layer (Mnih et al. 2015).

    It maps states (batch, height, width, stack) with values 0-255 to features (batch, 512). On a CPU, a run
    applies it to uint8 states with the sparse C++ kernels. Frames may also have channels, before or after their
    height and width.

    Attributes:
        kernel_init: the initialiser of every layer's weights. Biases start at zero.
        padding: "SAME" is Dopamine's network. "VALID" is the unpadded one of the Nature paper and PQN, which
            has 2.4 times fewer weights.
        layer_norm: whether each layer is normalised over its channels before its ReLU, as in PQN.
        motion_gain: if set, the first layer ignores a patch's mean brightness, and weighs the differences
            between the stacked frames this many times more than what they share. A small moving object is
            otherwise lost in the background, and is found much later. It rescales the first kernel, and costs
            nothing per state.
        dense: if False, the dense layer is left out, and the features are the last convolution's, flattened.
            That is for a network with a hidden layer of its own, such as a noisy one.

    Example:
        class MyNetwork(nn.Module):
            num_actions: int

            @nn.compact
            def __call__(self, states):
                return nn.Dense(self.num_actions)(NatureTorso(padding="VALID")(states))
    """

    kernel_init: jax.nn.initializers.Initializer = XAVIER
    padding: Literal["SAME", "VALID"] = dataclasses.field(default="SAME", kw_only=True)
    layer_norm: bool = dataclasses.field(default=False, kw_only=True)
    motion_gain: Positive | None = dataclasses.field(default=None, kw_only=True)
    dense: bool = dataclasses.field(default=True, kw_only=True)

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        states = _as_planes(states, "NatureTorso")
        if self.padding not in ("SAME", "VALID"):
            raise UserError(f"NatureTorso.padding must be 'SAME' or 'VALID', not {self.padding!r}.")
        batch, height, width, planes = states.shape
        padded = self.padding == "SAME"
        layout = Layout(batch, planes, height, width, padded, self.layer_norm, self.motion_gain, self.dense)
        if not padded and min(height, width) < _SMALLEST_UNPADDED:
            raise UserError(
                f"Unpadded convolutions need frames of at least {_SMALLEST_UNPADDED} pixels a side, not {height} x "
                f"{width}. Use larger frames, or NatureTorso.padding = 'SAME'."
            )
        shapes = zip(_LAYER_NAMES, layout.kernel_shapes, strict=True)
        layers = [_Layer(shape, self.kernel_init, name=name)() for name, shape in shapes]
        norms = [
            array
            for i, (channels, _, _) in enumerate(CONVOLUTIONS if self.layer_norm else ())
            for array in _Norm(channels, name=f"LayerNorm_{i}")()
        ]
        kernels, biases = zip(*layers, strict=True)
        weights = Weights(kernels, biases, tuple(norms))
        x = fast_features(layout, weights, states)
        if x is None:
            x = _xla_features(layout, weights, states)
        if self.layer_norm and self.dense:
            x = nn.relu(_normalize(x, *_Norm(FEATURES, name="LayerNorm_3")()))
        return x


class _Layer(nn.Module):
    """The parameters of an `nn.Conv` or `nn.Dense`, under the same names and random keys."""

    shape: tuple[int, ...]
    kernel_init: jax.nn.initializers.Initializer

    @nn.compact
    def __call__(self) -> tuple[jax.Array, jax.Array]:
        if not self.shape[0]:  # A dense layer that is left out has placeholders, and no parameters.
            return jnp.zeros(self.shape, jnp.float32), jnp.zeros(self.shape[-1:], jnp.float32)
        kernel = self.param("kernel", self.kernel_init, self.shape, jnp.float32)
        return kernel, self.param("bias", nn.initializers.zeros, self.shape[-1:], jnp.float32)


class _Norm(nn.Module):
    """The parameters of an `nn.LayerNorm`."""

    size: int

    @nn.compact
    def __call__(self) -> tuple[jax.Array, jax.Array]:
        scale = self.param("scale", nn.initializers.ones, (self.size,), jnp.float32)
        return scale, self.param("bias", nn.initializers.zeros, (self.size,), jnp.float32)


def _normalize(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=1e-6) * scale + bias


def _xla_features(layout: Layout, weights: Weights, states: jax.Array) -> jax.Array:
    x, padding = states.astype(jnp.float32) / 255, "SAME" if layout.padded else "VALID"
    for i, (_, _, stride) in enumerate(CONVOLUTIONS):
        kernel = (weights.kernels[i] if i else layout.first_kernel(weights.kernels[0])).astype(x.dtype)
        x = convolve(x, kernel, stride, padding) + weights.biases[i]
        x = nn.relu(_normalize(x, *weights.norms[2 * i : 2 * i + 2]) if layout.normalized else x)
    x = jax.lax.collapse(x, 1)
    if not layout.dense:
        return x
    x = x @ weights.kernels[-1] + weights.biases[-1]
    return x if layout.normalized else nn.relu(x)


@bindable
class ImpalaTorso(nn.Module):
    """Maps states (batch, height, width, stack) with values 0-255 to (batch, hidden_size) features.

    It is Dopamine's `ImpalaEncoder` and a dense layer, from Espeholt et al. 2018, "IMPALA: Scalable Distributed
    Deep-RL". Each of its three stages halves the image, and then applies two residual blocks.

    Attributes:
        width: multiplies the 16, 32 and 32 channels of the stages.
        hidden_size: the units of the dense layer. With 0 there is none, and the features are the last stage's.
    """

    width: Annotated[int, Range(1, 64)] = 1
    hidden_size: Annotated[int, Range(0, 65_536)] = 512

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        x = _as_planes(states, "ImpalaTorso").astype(jnp.float32) / 255
        for channels in (self.width * count for count in (16, 32, 32)):
            x = nn.max_pool(nn.Conv(channels, (3, 3), kernel_init=XAVIER)(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                inner = nn.Conv(channels, (3, 3))(nn.relu(x))
                x += nn.Conv(channels, (3, 3))(nn.relu(inner))
        x = nn.relu(x).reshape(len(x), -1)
        return nn.relu(nn.Dense(self.hidden_size, kernel_init=XAVIER)(x)) if self.hidden_size else x
