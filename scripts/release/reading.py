"""Small datasets, and checksums of all that a version of batch_rl reads from them through its public names.

Run as `python -m release.reading FUNCTION SOURCE`, in the folder that holds the data. The answer is printed in JSON.
"""

import hashlib
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import batch_rl

_SUBSETS = ("all", "30%", "top:25%", "first:40%", "last:10%", "shards:1", "last:60%+top:50%+50%", "shards:99")
# Only a long run of an agent that learned has these. The first three cut episodes.
_LONG_SUBSETS = ("paper:1%", "million:0", "million:1+first:1%", "mixed", "medium", "expert")
_PRELOADS = (False, True, "decoded")
# Steps and discounts. The horizons lie below, at and above the stack's size, the block's size and every episode's.
_RETURNS = ((1, 0.99), (2, 0.0), (3, 0.99), (4, 1.0), (5, 0.9), (20, 0.997), (10**9, 0.99))
_LENGTHS = (1, 7, 50)
_WEIGHTS = ("size", "equal", {"Breakout": 3, "MsPacman": 0, "Pong": 1})
_DATASET_FIELDS = ("num_steps", "num_episodes", "num_actions", "returns")
_EPISODE_FIELDS = """observations actions rewards raw_rewards action_probabilities lives returns_to_go raw_return
    truncated"""
# A folder, and the shape, type and stack size of its frames.
_TOYS = {
    "stacked": ((5, 13), "uint8", 4),
    "vectors": ((3,), "float32", 1),
    "deep-stack": ((2,), "int16", 18),
    "colour": ((14, 14, 3), "uint8", 2),
}
# Real frames, with lives, action probabilities and time-outs.
PLAY_COMMAND = [
    "batch_rl.baselines.train",
    "--base_dir=reading/played",
    "--gin_files=configs/random.gin",
    "--game=Breakout",
    "--seed=1",
    "--gin_bindings=Runner.num_iterations=3",
    "--gin_bindings=Runner.training_steps=500",
    "--gin_bindings=Runner.max_steps_per_episode=180",
]

Reading = tuple[str, Any]  # What was read, and an array or a number.


def _write_random(folder: str, spec: Any, rng: np.random.Generator, rewards: list[float]) -> None:
    """Writes an episode of every length from 1 to 40, so that they end at each place in a block."""
    with batch_rl.DatasetWriter(f"reading/{folder}", spec, shard_steps=150) as writer:
        for length in rng.permutation(40) + 1:
            frames = rng.integers(99, size=(length + 1, *spec.observation_shape))
            writer.add_episode(
                frames.astype(spec.observation_dtype),
                rng.integers(spec.num_actions, size=length),
                rng.choice(rewards, length),
                truncated=rng.random() < 0.3,
            )


def write() -> None:
    rng = np.random.default_rng(0)
    for name, (shape, dtype, stack) in _TOYS.items():
        spec = batch_rl.custom_environment(name, shape, 300, observation_dtype=dtype, stack_size=stack)
        # One run's rewards fit in a byte, and the other's do not.
        _write_random(f"{name}/1", spec, rng, [0, 1, -3])
        _write_random(f"{name}/2", spec, rng, [0.1, 0, -7.3, 1e4])
    for game, seed in (("Breakout", 1), ("MsPacman", 1), ("Pong", 1), ("Pong", 2)):
        spec = batch_rl.atari_environment(game, screen_size=6, full_action_space=seed == 2)
        _write_random(f"games/{game}/{seed}", spec, rng, [0, 0, 1, -1, 25])
    with batch_rl.DatasetWriter("reading/long", batch_rl.custom_environment("long", (1,), 4)) as writer:
        for skill, length in enumerate(rng.integers(500, 1500, 1700)):
            frames = rng.integers(256, size=(length + 1, 1), dtype=np.uint8)
            writer.add_episode(frames, rng.integers(4, size=length), rng.integers(2000, size=length) < skill)


def _draws(data: Any, **options: Any) -> Iterator[Reading]:
    """Reads the second batch of each kind, which also shows that the first took the same random numbers."""
    streams = {
        **{f"n_step={n}": data.batches(24, 1, n_step=n, gamma=gamma, **options) for n, gamma in _RETURNS},
        **{f"length={length}": data.sequences(length, 6, 2, **options) for length in _LENGTHS},
        "a large batch": data.batches(600, np.random.default_rng(3), **options),
    }
    for title, stream in streams.items():
        for field, values in next(itertools.islice(stream, 1, None))._asdict().items():
            yield f"{title}, {field}", values


def _dataset(data: Any) -> Iterator[Reading]:
    yield from ((field, getattr(data, field)) for field in _DATASET_FIELDS)
    for number, episode in enumerate([*data.episodes[:5], data.episodes[-1]]):
        for field in _EPISODE_FIELDS.split():
            yield f"episode {number}, {field}", getattr(episode, field)
    yield from _draws(data)


def _games(games: Any) -> Iterator[Reading]:
    yield "sizes", [games.num_steps, games.num_episodes, games.num_actions]
    yield "names", games.names
    for weights in _WEIGHTS:
        yield from ((f"weights={weights}, {what}", value) for what, value in _draws(games, weights=weights))
    yield from ((f"MsPacman, {what}", value) for what, value in _dataset(games["MsPacman"]))


def _checksum(value: Any) -> str:
    array = np.asarray("None" if value is None else value)
    return f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def _subsets(whole: Any, subsets: tuple[str, ...]) -> dict[str, str]:
    read = _games if isinstance(whole, batch_rl.Games) else _dataset
    found = {}
    for subset in subsets:
        try:
            part = whole.subset(subset, seed=5)
        except batch_rl.UserError:
            found[subset] = "refused"
        else:
            found |= {f"{subset}, {what}": _checksum(value) for what, value in read(part)}
    return found


def checksums() -> dict[str, dict[str, str]]:
    """Returns, for each way of opening each dataset, a checksum of every array that was read."""
    found = {}
    for name, preload in itertools.product([*_TOYS, "played", "long"], _PRELOADS):
        data = batch_rl.open_dataset(f"reading/{name}", preload=preload)
        found[f"{name}, preload={preload}"] = _subsets(data, _LONG_SUBSETS if name == "long" else _SUBSETS)
    for cache_gb, subsets in ((2.0, _SUBSETS), (5e-5, ("all",))):
        games = batch_rl.open_games("reading/games", cache_gb=cache_gb)
        found[f"games, cache_gb={cache_gb}"] = _subsets(games, subsets)
    return found


def compare(old: dict[str, Any], new: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Yields a title for each way of opening a dataset, and what differs. A field that is new is no difference."""
    for title, arrays in old.items():
        differing = [what for what, checksum in arrays.items() if new[title].get(what) != checksum]
        yield f"reading: {title} ({len(arrays)} arrays)", differing[:8]


if __name__ == "__main__":
    if Path(batch_rl.__file__).parents[1] != Path(sys.argv[2]):
        sys.exit(f"Python imported {batch_rl.__file__}, which is not in {sys.argv[2]}.")
    print(json.dumps({"write": write, "checksums": checksums}[sys.argv[1]]()))
