"""Estimates how much slower an update is, if it cannot take the CPU kernels' fused step."""

from typing import Any

import jax

from batch_rl.kernels import native

# The unit of these costs is the time of one fused DQN update on a batch of 32. They are fitted to
# benchmarks/methods.py on two Zen 4 cores.
_TORSO_PASS = 0.3  # One forward or backward pass of the kernels, on a batch of 32.
_DENSE_GIGAFLOP, _CONVOLVING_GIGAFLOP = 0.67, 2.0  # A gigaflop in XLA, without and with convolutions.
_MILLION_WEIGHTS = 0.135  # Writing out the gradient of a million weights, and taking an optax step with it.


def slowdown(prepare: jax.stages.Traced, weights: Any, batch_size: int) -> float:
    """Estimates how many times longer an update takes than DQN's fused update on a batch of the same size.

    `prepare` is a trace of `Update.prepare`, the half of an update that computes the gradient.
    """
    lowered, batches = prepare.lower(), batch_size / 32
    text = lowered.as_text()
    passes = sum(text.count(f"@{name}(") for name in (native.FORWARD, native.BACKWARD))
    gigaflops = max(0, (lowered.cost_analysis() or {}).get("flops", 0)) / 1e9
    xla = gigaflops * (_CONVOLVING_GIGAFLOP if "stablehlo.convolution" in text else _DENSE_GIGAFLOP)
    step = sum(leaf.size for leaf in jax.tree.leaves(weights)) / 1e6 * _MILLION_WEIGHTS
    return float(passes * _TORSO_PASS + (xla + step) / batches)


def in_words(ratio: float) -> str:
    if ratio < 1.25:
        return "An update should take no longer than DQN's all the same."
    rough = f"{round(ratio * 2) / 2:g}" if ratio < 3 else f"{float(f'{ratio:.1g}'):,.0f}"
    return f"An update takes an estimated {rough} times as long as DQN's."
