"""Acting with no JAX in between, for a network that is the torso and one linear layer, as DQN's is.

With one emulator, the kernels' work for a step is so short that a compiled call's dispatch would add much to it.
"""

import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from batch_rl.frames.native import Struct, address
from batch_rl.kernels import native, torso
from batch_rl.kernels.calls import FEATURES, Layout, Weights
from batch_rl.system.arrays import Array, aligned_empty
from batch_rl.system.machine import allotted_cores


class DirectNetwork:
    """Maps a fixed number of states to their outputs. It keeps a memo, as `calls.act` does.

    `indices` are the positions of its ten weights among the variables' leaves: the torso's, and then the layer's.
    """

    def __init__(self, layout: Layout, indices: list[int], outputs: int, threads: int | None):
        self._act, self._indices = native.load().act_directly, indices
        self._memo = np.zeros(native.load().memo_bytes(layout.native), np.uint8)
        self._shape, self._results = layout[:4], np.zeros((layout.batch, outputs), np.float32)
        sizes = min(threads or allotted_cores(), allotted_cores()), *layout[:5], outputs
        features = aligned_empty((layout.batch, FEATURES), np.float32)
        # `struct Network` in csrc/handlers.cc. The weights' addresses come last.
        self._struct = Struct(*sizes, self._memo, features, self._results, *[None] * len(indices))
        self._variables: Any = None
        self._weights: list[jax.Array] = []

    @classmethod
    def of(
        cls,
        function: Callable[[Any, jax.Array], jax.Array],
        variables: Any,
        frames: Array,
        threads: int | None,
    ) -> Self | None:
        """Returns the network that `function(variables, frames)` is, or None if it computes anything else."""
        found: list[tuple[Layout, list[int]]] = []

        def after_torso(features: jax.Array, variables: Any, frames: jax.Array) -> jax.Array:
            index_of = {id(leaf): i for i, leaf in enumerate(jax.tree.leaves(variables))}

            def record(layout: Layout, weights: Weights, images: jax.Array) -> jax.Array:
                indices = [index_of.get(id(leaf), -1) for leaf in jax.tree.leaves(weights)]
                is_plain = layout.dense and not layout.normalized and layout.motion_gain is None
                if found or not is_plain or images is not frames or -1 in indices:
                    return torso.sparse_features(layout, weights, images)
                found.append((layout, indices))
                return features

            with torso.intercept(record):
                return function(variables, frames)

        traced = jax.make_jaxpr(after_torso)(np.zeros((len(frames), FEATURES), np.float32), variables, frames)
        if not (head := _linear_layer(traced.jaxpr)):
            return None
        ((layout, indices),) = found
        return cls(layout, indices + head, traced.out_avals[0].shape[1], threads)

    def __call__(self, variables: Any, frames: Array) -> Array:
        """Returns the outputs for frames (batch, planes, height, width) of uint8."""
        if fresh := variables is not self._variables:
            self._point_at(variables)
        frames = np.ascontiguousarray(frames, np.uint8)
        if frames.shape != self._shape or self._weights[0].is_deleted():  # The native code trusts both.
            raise ValueError(
                f"It needs frames of shape {self._shape}, and weights that no update has replaced."
            )
        if not self._act(self._struct.address, address(frames), fresh):
            raise MemoryError
        return self._results.copy()

    def _point_at(self, variables: Any) -> None:
        leaves, self._variables = jax.tree.leaves(variables), variables
        if self._weights and all(map(operator.is_, self._weights, map(leaves.__getitem__, self._indices))):
            return  # A `Descent` has updated them in place.
        self._weights = [_on_device(leaves[index]) for index in self._indices]
        for place, array in enumerate(self._weights, -len(self._weights)):
            self._struct.values[place] = array.unsafe_buffer_pointer()


def _on_device(leaf: jax.Array | Array) -> jax.Array:
    array: Any = jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf
    return array if array.is_ready() else array.block_until_ready()  # Blocking would give up the GIL.


def _linear_layer(jaxpr: Any) -> list[int] | None:
    """If the result is the first argument times a kernel, plus a bias, returns their places among the others."""
    makers = {id(var): equation for equation in jaxpr.eqns for var in equation.outvars}
    places = {id(var): place for place, var in enumerate(jaxpr.invars, -1) if var.aval.dtype == np.float32}

    def maker(var: Any, primitive: str) -> Any:
        equation = makers.get(id(var))
        return equation if equation and equation.primitive.name == primitive else None

    def before_reshaping(var: Any) -> Any:
        equation = maker(var, "reshape") or maker(var, "squeeze")
        reorders = equation and equation.primitive.name == "reshape" and equation.params["dimensions"]
        return before_reshaping(equation.invars[0]) if equation and not reorders else var

    shape = jaxpr.outvars[0].aval.shape
    if not (total := maker(before_reshaping(jaxpr.outvars[0]), "add")):
        return None
    product, row = maker(total.invars[0], "dot_general"), total.invars[1]
    if not product or product.params["dimension_numbers"] != (((1,), (0,)), ((), ())):
        return None
    features, kernel, bias = (places.get(id(var)) for var in (*product.invars, before_reshaping(row)))
    fits = product.invars[1].aval.shape == (FEATURES, shape[1]) and row.aval.shape == (1, shape[1])
    return [kernel, bias] if fits and features == -1 and kernel is not None and bias is not None else None
