"""Time and memory to open 60 games x 5 runs x 200 shards with `open_games`, and its rate of batches.

The tree is synthetic: every shard is a hard link to one of 250,000 steps of random play, under a real manifest.
"""

import argparse
import dataclasses
import os
import tempfile
from pathlib import Path

from common import bindings, finish, start, train

from batch_rl.envs.games import GAMES
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest

MEASURE = """
import itertools, resource, sys, time
import batch_rl

def timed(title, work):
    began = time.perf_counter()
    result = work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"{title:62}{time.perf_counter() - began:7.2f} s, {peak:6,.0f} MB at most so far")
    return result

def read(batches, count):
    for _ in itertools.islice(batches, count):
        pass

games = timed("Opening it", lambda: batch_rl.open_games(sys.argv[1]))
print(games)
timed("Its first batch of 32", lambda: read(games.batches(), 1))
timed("The subset 1%", lambda: games.subset("1%"))
timed("100 batches from all of it, each from shards not yet read", lambda: read(games.batches(), 100))
part = games.subset("shards:199")
timed("100 batches from its last shards, for the first time", lambda: read(part.batches(), 100))
timed("1,000 more", lambda: read(part.batches(), 1000))
one = games["Pong"].subset("shards:199")
read(one.batches(), 10)
timed("1,000 batches from one game's last shards, as a Dataset", lambda: read(one.batches(), 1000))
"""


def build_tree(source: RunFolder, root: Path) -> None:
    manifest = read_manifest(source)
    info = manifest.shards[0]
    shards = tuple(dataclasses.replace(info, index=i, first_row=i * info.rows) for i in range(200))
    for game in GAMES:
        spec = dataclasses.replace(manifest.environment, game=game)
        for seed in range(1, 6):
            folder = RunFolder(root / game / str(seed))
            write_manifest(
                folder,
                dataclasses.replace(manifest, environment=spec, seed=seed, shards=shards, iterations=200),
            )
            folder.replay_logs.mkdir()
            folder.meta.mkdir()
            for index in range(200):
                for old, new in zip(source.shard_files(0), folder.shard_files(index), strict=True):
                    os.link(old, new)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        source, root = RunFolder(Path(name) / "source"), Path(name) / "root"
        settings = bindings("Runner.num_iterations=1", "Runner.num_envs=4")
        train(source.root, "--gin_files=configs/random.gin", "--game=Pong", *settings)
        build_tree(source, root)
        print(finish(start(["-c", MEASURE, root])), end="")


if __name__ == "__main__":
    main()
