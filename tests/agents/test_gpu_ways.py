"""What a run does differently on a GPU, tried on JAX's CPU back end."""

import logging

import jax
import numpy as np
import pytest
from helpers import SMALL_ATARI, assert_same_weights, digests, train

from batch_rl.agents._convolution import as_product, convolve
from batch_rl.agents._pinned import Outbox
from batch_rl.agents.compute import Compute

ACTING_AND_LEARNING = "Compiling jit(_trace_from", "Compiling jit(several)"


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("height", "side", "stride"), [(84, 8, 4), (21, 4, 2), (11, 3, 1)])
def test_the_product_and_its_gradients_are_the_convolutions(padding, height, side, stride):
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.standard_normal(shape, "f4") for shape in ((2, height, height + 3, 3), (side, side, 3, 5))
    )

    def results(function):
        output, backward = jax.vjp(lambda *both: function(*both, stride, padding), x, kernel)
        return output, *backward(jax.numpy.cos(np.arange(output.size, dtype="f4")).reshape(output.shape))

    for found, expected in zip(*jax.jit(lambda: (results(as_product), results(convolve)))(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3, strict=True)


def test_a_slot_is_overwritten_only_after_its_reader_has_ended():
    class Reader:
        def block_until_ready(self):
            seen.append(first.view.tolist())

    outbox, seen = Outbox(depth=2), []
    first = outbox.put(np.uint8([1, 2]))
    first.reader = Reader()
    assert outbox.put(np.uint8([3, 4])) is not first and not seen
    assert outbox.put(np.uint8([5, 6])) is first and seen == [[1, 2]]


@pytest.mark.parametrize("emulators", [1, 8])
def test_pinned_memory_changes_no_result_and_compiles_nothing_twice(tmp_path, monkeypatch, caplog, emulators):
    flags = "Runner.compute_path='accelerator'", f"Runner.num_envs={emulators}", "Runner.num_iterations=1"
    compiled = []
    for pins in (False, True):
        monkeypatch.setattr(Compute, "pins_memory", pins)
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            train(tmp_path / str(pins), *SMALL_ATARI, *flags)
        compiled.append([line.split()[1] for line in caplog.messages if line.startswith(ACTING_AND_LEARNING)])
    assert len(set(compiled[0])) == 2 and compiled[1] == compiled[0]
    assert digests(tmp_path / "True") == digests(tmp_path / "False")
    assert_same_weights(tmp_path / "True", tmp_path / "False")
