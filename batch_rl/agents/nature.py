"""The convolutional torso of the Nature DQN, in plain JAX. On a CPU, `batch_rl.kernels` computes it faster."""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from batch_rl.agents.images import as_planes
from batch_rl.agents.parts import bindable
from batch_rl.agents.ranges import Positive
from batch_rl.errors import UserError
from batch_rl.kernels.calls import CONVOLUTIONS, FEATURES, Layout, Weights
from batch_rl.kernels.torso import fast_features

_LAYER_NAMES = ("Conv_0", "Conv_1", "Conv_2", "Dense_0")
_SMALLEST_UNPADDED = 36  # Pixels that one position of the last convolution sees.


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

    kernel_init: jax.nn.initializers.Initializer = nn.initializers.xavier_uniform()
    padding: Literal["SAME", "VALID"] = dataclasses.field(default="SAME", kw_only=True)
    layer_norm: bool = dataclasses.field(default=False, kw_only=True)
    motion_gain: Positive | None = dataclasses.field(default=None, kw_only=True)
    dense: bool = dataclasses.field(default=True, kw_only=True)

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        states = as_planes(states)
        if states.ndim != 4:
            raise UserError(
                f"NatureTorso takes frames, as (batch, height, width, stack), and these states are {states.shape}. "
                "For other observations, drop the bindings of NatureTorso, such as those of quick.gin or expert.gin."
            )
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
        layers = [
            _Layer(shape, self.kernel_init, name=name)() if shape[0] else _no_layer(shape)
            for name, shape in zip(_LAYER_NAMES, layout.kernel_shapes, strict=True)
        ]
        norms = [
            array
            for i, (channels, _, _) in enumerate(CONVOLUTIONS if self.layer_norm else ())
            for array in _Norm(channels, name=f"LayerNorm_{i}")()
        ]
        kernels, biases = zip(*layers, strict=True)
        weights = Weights(kernels, biases, tuple(norms))
        x = fast_features(layout, weights, jnp.moveaxis(states, -1, 1))
        if x is None:
            x = _xla_features(layout, weights, states)
        if self.layer_norm and self.dense:
            x = nn.relu(_normalize(x, *_Norm(FEATURES, name="LayerNorm_3")()))
        return x


def _no_layer(shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Returns a placeholder kernel and bias for a dense layer that is left out. Neither is a parameter."""
    return jnp.zeros(shape, jnp.float32), jnp.zeros(shape[-1:], jnp.float32)


class _Layer(nn.Module):
    """The parameters of an `nn.Conv` or `nn.Dense`, under the same names and random keys."""

    shape: tuple[int, ...]
    kernel_init: jax.nn.initializers.Initializer

    @nn.compact
    def __call__(self) -> tuple[jax.Array, jax.Array]:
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
        x = jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x += weights.biases[i]
        x = nn.relu(_normalize(x, *weights.norms[2 * i : 2 * i + 2]) if layout.normalized else x)
    x = jax.lax.collapse(x, 1)
    if not layout.dense:
        return x
    x = x @ weights.kernels[-1] + weights.biases[-1]
    return x if layout.normalized else nn.relu(x)
