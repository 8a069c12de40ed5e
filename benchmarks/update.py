"""Times one DQN update and one acting call on real frames, on the sparse path and on plain XLA.

python benchmarks/update.py --games Pong Breakout Riverraid
taskset -c 0 python benchmarks/update.py    # one core
"""

import argparse
import functools
import time
from typing import Any

import ale_py
import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ale_py import roms

from batch_rl import kernels

BATCH = 32
STACK = 4
UPDATE_PERIOD = 4  # acting calls per update
ACTIONS = 6
OPTIMIZERS = {
    "adam": kernels.adam(6.25e-5, eps=1.5e-4),
    "rmsprop": kernels.rmsprop(2.5e-4, decay=0.95, eps=1e-5, centered=True, initial_scale=1.0),
}


class QNetwork(nn.Module):
    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        return nn.Dense(ACTIONS)(kernels.NatureTorso()(jnp.moveaxis(frames, 1, -1)))


def play(game: str, steps: int) -> np.ndarray:
    """Returns (steps, 84, 84) preprocessed frames of random play."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", 0)
    rom = roms.get_rom_path("".join(f"_{c.lower()}" if c.isupper() else c for c in game).lstrip("_"))
    if rom is None:
        raise SystemExit(f"There is no game called {game}.")
    ale.loadROM(rom)
    actions = ale.getMinimalActionSet()
    frames = []
    for choice in np.random.default_rng(0).integers(len(actions), size=steps):
        screens = []
        for frame in range(4):
            ale.act(actions[choice])
            if frame >= 2:
                screens.append(ale.getScreenGrayscale())
        frames.append(cv2.resize(np.maximum(*screens), (84, 84), interpolation=cv2.INTER_AREA))
        if ale.game_over():
            ale.reset_game()
    return np.stack(frames)


def measure(
    frames: np.ndarray, path: str, optimizer: optax.GradientTransformation, seconds: float
) -> tuple[float, float]:
    """Returns the median milliseconds of an update and of an acting call, interleaved as in training."""
    network: Any = QNetwork()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(online: Any, state: Any, target: Any, windows: jax.Array, actions: jax.Array) -> Any:
        goals = 0.99 * network.apply(target, windows[:, 1:]).max(axis=1)

        def loss_fn(variables: Any) -> tuple[jax.Array, None]:
            chosen = (network.apply(variables, windows[:, :STACK]) * jax.nn.one_hot(actions, ACTIONS)).sum(1)
            return optax.huber_loss(chosen, goals).mean(), None

        return kernels.descend(loss_fn, online, state, optimizer)[:3]

    @jax.jit
    def act(online: Any, stack: jax.Array) -> jax.Array:
        return network.apply(online, stack).argmax(axis=1)

    rng = np.random.default_rng(0)
    online = jax.jit(network.init)(jax.random.key(0), frames[None, :STACK])
    target, state = jax.tree.map(jnp.copy, online), optimizer.init(online)
    updates: list[float] = []
    acts: list[float] = []
    with kernels.use_path(path):
        while sum(updates[1:]) < seconds:  # The first round compiles.
            starts = rng.integers(len(frames) - STACK, size=BATCH)
            windows = frames[starts[:, None] + np.arange(STACK + 1)]
            actions = rng.integers(ACTIONS, size=BATCH, dtype=np.int32)
            began = time.perf_counter()
            online, state, _ = jax.block_until_ready(update(online, state, target, windows, actions))
            updates.append(time.perf_counter() - began)
            for window in windows[:UPDATE_PERIOD]:
                began = time.perf_counter()
                np.asarray(act(online, window[None, :STACK]))
                acts.append(time.perf_counter() - began)
    return 1e3 * float(np.median(updates[1:])), 1e3 * float(np.median(acts[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--games", nargs="+", default=["Pong", "Breakout", "Riverraid"])
    parser.add_argument("--paths", nargs="+", default=["sparse", "xla"], choices=["sparse", "xla"])
    parser.add_argument("--optimizers", nargs="+", default=list(OPTIMIZERS), choices=list(OPTIMIZERS))
    parser.add_argument("--steps", type=int, default=10_000, help="steps of random play to sample from")
    parser.add_argument("--seconds", type=float, default=2.0, help="of updates, per line of the table")
    parser.add_argument("--async_dispatch", action="store_true", help="let JAX dispatch on another thread")
    args = parser.parse_args()
    jax.config.update("jax_cpu_enable_async_dispatch", args.async_dispatch)

    print(f"jax {jax.__version__}, {jax.default_backend()}, instruction set {kernels.instruction_set()}")
    print(f"{'game':<12}{'optimizer':<11}{'path':<8}{'update ms':>10}{'acting ms':>11}")
    for game in args.games:
        frames = play(game, args.steps)
        for name in args.optimizers:
            for path in args.paths:
                update, act = measure(frames, kernels.resolve_path(path)[0], OPTIMIZERS[name], args.seconds)
                print(f"{game:<12}{name:<11}{path:<8}{update:>10.2f}{act:>11.3f}", flush=True)


if __name__ == "__main__":
    main()
