"""Reading: start-up and memory at 50M steps, sampling against Dopamine, and offline CQL against d3rlpy."""

import argparse
import contextlib
import dataclasses
import itertools
import tempfile
from pathlib import Path

from common import Peer, bindings, compare, finish, start, train

from batch_rl.storage.layout import SHARD_FIELDS, RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest

# Timed from before the import. 4,000 batches reach every shard many times.
PROBE = """
import resource, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
began = time.perf_counter()
import batch_rl
data = batch_rl.open_dataset(sys.argv[1:])
batches = data.batches(seed=0)
next(batches)
first = time.perf_counter() - began
for _ in range(4000):
    next(batches)
shards = batch_rl.dataset.reader.step_index(data).shards
for number in range(len(shards)):
    shards.open(number).final_frames  # Otherwise loaded by the first batch that ends an episode there.
import psutil
memory = psutil.Process().memory_full_info().uss / 1e6
print(f"  {data.num_steps:>12,} steps: first batch after {first:.2f} s, {memory:.0f} MB of private memory")
"""
# Pages of the shared tables are counted apart: the system calls them private while only one worker has touched them.
WORKERS = """
import sys, batch_rl, psutil, torch
from batch_rl.interop.torch import TransitionDataset
steps = TransitionDataset(batch_rl.open_dataset(sys.argv[2:]))
sampler = torch.utils.data.RandomSampler(steps, replacement=True, num_samples=10**9)
loader = torch.utils.data.DataLoader(steps, 256, sampler=sampler, num_workers=2, multiprocessing_context=sys.argv[1])
batches = iter(loader)
for _ in range(10 + len(steps) // 500_000):
    next(batches)
maps = psutil.Process(batches._workers[0].pid).memory_maps()
shared = sum(part.rss for part in maps if "memfd:batch_rl" in part.path)
own = sum(part.private_clean + part.private_dirty for part in maps if "memfd:batch_rl" not in part.path)
print(f"  {len(steps):>12,} steps, {sys.argv[1]}: {own / 1e6:.0f} MB private, {shared / 1e6:.0f} MB shared by all")
"""


def linked_run(source: RunFolder, target: RunFolder, steps: int, seed: int = 0) -> Path:
    """A run of that many steps, whose every shard is a link to the source's first.

    Runs that are read together need seeds of their own, or they count as copies of one.
    """
    manifest = dataclasses.replace(read_manifest(source), seed=seed)
    info = manifest.shards[0]
    target.replay_logs.mkdir(parents=True)
    target.meta.mkdir()
    shards = tuple(
        dataclasses.replace(info, index=k, first_row=k * info.rows) for k in range(-(-steps // info.steps))
    )
    for k in range(len(shards)):
        target.sidecar(k).symlink_to(source.sidecar(0))
        for field in SHARD_FIELDS:
            target.shard_file(field, k).symlink_to(source.shard_file(field, 0))
    write_manifest(target, dataclasses.replace(manifest, shards=shards, iterations=len(shards)))
    return target.root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder with a full-size first shard")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer_python", help="a Python with d3rlpy, deflate and psutil")
    flags = parser.parse_args()
    source = RunFolder(flags.run.absolute())
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        folders = (Path(root, str(number)) for number in itertools.count())
        small = linked_run(source, RunFolder(next(folders)), 5 * 10**6)
        large = [linked_run(source, RunFolder(next(folders)), 50 * 10**6, seed) for seed in range(10)]
        print("Opening and sampling, with at most 1,024 open files")
        for runs in ([small], large[:1], large[:5]):
            print(finish(start(["-c", PROBE, *runs])), end="", flush=True)

        if flags.peer_python:
            print("Memory of a PyTorch DataLoader's worker")
            for method, runs in itertools.product(("fork", "spawn"), ([source.root], large)):
                print(
                    finish(start(["-c", WORKERS, method, *runs], python=flags.peer_python)),
                    end="",
                    flush=True,
                )

        buffers = stack.enter_context(contextlib.closing(Peer("dopamine_buffers", source.root, cores="0")))
        reader = stack.enter_context(contextlib.closing(Peer("our_reader", large[0], cores="0")))
        sides = {
            "Dopamine's classic buffer, from memory": lambda: buffers.rate("classic"),
            "Dopamine's JAX buffer, from memory": lambda: buffers.rate("jax"),
            "batch_rl, from the files of 50M steps": reader.rate,
        }
        compare("Sampling on one core", "batches/s", sides, flags.repeats)

        if flags.peer_python:
            peer = stack.enter_context(
                contextlib.closing(Peer("d3rlpy_cql", source.root, python=flags.peer_python))
            )
            plan = bindings(
                "Runner.num_iterations=2", "Runner.training_steps=2000", "Runner.evaluation_steps=0"
            )
            cql = ["--gin_files=configs/offline/cql.gin", f"--replay_dir={source.root}", *plan]
            sides = {
                "d3rlpy DiscreteCQL": peer.rate,
                "batch_rl": lambda: train(next(folders), *cql, offline=True)["updates_per_second"],
            }
            compare("Offline CQL, 200 quantiles, batch 32", "updates/s", sides, flags.repeats)


if __name__ == "__main__":
    main()
