"""The half of the fused step that changes the weights. It calls the kernels with no JAX in between.

Nothing else can run during this half, so a compiled call's dispatch would leave every other core idle.
"""

import ctypes
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from batch_rl.frames.native import Struct, address
from batch_rl.kernels import native
from batch_rl.kernels.calls import DENSE_BIAS, DENSE_KERNEL
from batch_rl.kernels.fused import Fusable, PartialGradient
from batch_rl.kernels.torso import Site
from batch_rl.system.arrays import Array, aligned_empty
from batch_rl.system.machine import allotted_cores

# XLA reuses a donated array's memory only if nothing else can see it, and otherwise makes a copy.
_take_over = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree), donate_argnums=0)


class Descent:
    """Owns a network's variables and their optimiser's state, and overwrites them at each `step`.

    It takes over the arrays that it is given, as a jitted function takes donated ones. Use its `variables`, `state`
    and `steps` instead. They are JAX arrays whose contents change, so nothing may read them during a step.

    A row of the dense kernel that has no gradient is skipped. Its moments are out of date until `catch_up`.
    """

    def __init__(
        self,
        site: Site,
        optimizer: Fusable,
        variables: Any,
        state: Any,
        steps: jax.Array,
        threads: int | None,
    ):
        self.variables, self.state, self.steps = jax.block_until_ready(_take_over((variables, state, steps)))
        self._site, self._optimizer, self._library = site, optimizer, native.load()
        self._threads = min(threads or allotted_cores(), allotted_cores())
        counts = jax.tree.leaves((optimizer.without_moments(self.state), self.steps))
        self._counts = [ctypes.c_int32.from_address(count.unsafe_buffer_pointer()) for count in counts]

        # By leaf of the variables: the addresses of its weights, of its v, and of its m or else null.
        paths, leaves = zip(*jax.tree.leaves_with_path(self.variables), strict=True)
        addresses = np.zeros((len(leaves), 3), np.int64)
        for column, tree in enumerate((self.variables, *optimizer.moments(self.state))):
            addresses[:, column] = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tree)]
        dense = site.indices[DENSE_KERNEL]
        dense_kernel, *self._dense_moments = addresses[dense].tolist()
        # csrc/torso.h gives the encoding, at kBusy. Weight decay changes every row, so then none is idle.
        self._idle = None if optimizer.weight_decay else np.zeros(len(leaves[dense]), np.uint8)

        # The torso's gradients lie one after the other, since the kernels write the normalisations' as one array.
        others = [i for i in site.indices if i != dense]
        ends = list(itertools.accumulate(leaves[i].size for i in others))
        pieces = np.split(aligned_empty((ends[-1],), np.float32), ends[:-1])
        self._gradients = {i: piece.reshape(leaves[i].shape) for i, piece in zip(others, pieces, strict=True)}
        results = [self._gradients.get(i, dense_kernel) for i in site.indices] + [None]

        # `struct Descent` in csrc/handlers.cc. Its first fields are a gradient's `backward_inputs`.
        kernels = addresses[list(site.indices[: DENSE_KERNEL + 1]), 0].tolist()
        self._struct = Struct(
            *[None] * 5,
            *(self._threads, optimizer.rule, *site.layout.native),
            *(*kernels, *results[: DENSE_BIAS + 2], *self._dense_moments, self._idle),
        )
        # A `struct Parameter` in csrc/torso.h for each other leaf that is trained.
        trained = [i for i, path in enumerate(paths) if path[0].key == "params" and i != dense]
        gradients = [address(self._gradients[i]) if i in others else 0 for i in trained]
        self._parameters: Array = np.column_stack(
            (addresses[trained], [leaves[i].size for i in trained], gradients)
        )
        self._outside_torso = [(row, i) for row, i in enumerate(trained) if i not in others]

    def step(self, gradient: PartialGradient) -> bool:
        """Finishes the gradient and takes the optimiser's step. Returns whether the dense kernel is still finite."""
        site, gradients = self._site, self._gradients
        assert gradient.site == site, "The native code trusts the shapes."
        gradient.backward_inputs[0].block_until_ready()  # One call made all of its arrays.
        for place, array in enumerate(gradient.backward_inputs):
            self._struct.values[place] = array.unsafe_buffer_pointer()
        if not self._library.backward_directly(self._struct.address):
            raise MemoryError
        # The forward pass skips weights that meet only zeros. The backward pass reports a non-finite one here.
        finite = not np.isnan(gradients[site.indices[DENSE_BIAS]][0])

        if site.layout.motion_gain is not None:
            first = gradients[site.indices[0]]
            first[...] = site.layout.first_kernel(first)
        for index in site.shared:
            gradients[index] += np.asarray(gradient.leaves[index])
        for row, index in self._outside_torso:
            self._parameters[row, -1] = gradient.leaves[index].unsafe_buffer_pointer()
        if not self._library.step(self._struct.address, address(self._parameters), len(self._parameters)):
            raise MemoryError
        for count in self._counts:
            count.value += 1
        return finite

    def catch_up(self) -> None:
        """Makes the optimiser's state exactly what it would be if no row had been skipped."""
        if self._idle is None:
            return
        for moment, decay in zip(
            self._dense_moments, (self._optimizer.v_decay, self._optimizer.m_decay), strict=True
        ):
            if moment:
                self._library.catch_up(moment, decay, address(self._idle), len(self._idle))
        self._idle[:] = 0
