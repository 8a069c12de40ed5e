"""Compiles acting and the update of every shipped config for an H100, with no GPU, and checks the result.

Nothing is run, so it says nothing of speed or rounding. `scripts/test.sh` installs the compiler.
"""
# ruff: noqa: E402

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).absolute().parents[1]
sys.path.insert(0, str(ROOT / ".venv/gpu_compiler"))
os.environ["JAX_PLATFORMS"] = "cpu"  # The plugin then needs no driver.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # A cached program would list no launches.

import jax
import numpy as np
from jax.experimental import topologies

from batch_rl import atari_environment
from batch_rl.agents.compute import Compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy
from batch_rl.config.environment import online_environment
from batch_rl.config.load import load_config
from batch_rl.config.settings import Config
from batch_rl.config.settle import settle
from batch_rl.replay import device
from batch_rl.sampling.packed import pack
from batch_rl.sampling.plan import Transitions
from batch_rl.training.offline import _round_size

jax.default_backend = lambda: "gpu"  # So batch_rl traces what it would on one.

LAUNCHES = ROOT / "scripts/gpu_launches.json"
# The figures are from XLA's own description of the card. Without the versions, XLA keeps the calls of cuDNN and
# cuBLAS out of command buffers.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "12.8.0" compile_time_toolkit_version: "12.8.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
# These come after all that is checked, and so save time without changing it.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
# Each ring takes more than any update's own arrays do, so that a copy of one shows in the memory that a call needs.
TILES, NUMBERS = jax.ShapeDtypeStruct((2**24, 144), np.uint8), jax.ShapeDtypeStruct((2**24, 49), np.uint32)


def size_of(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Pinned(jax.ShapeDtypeStruct):
    """An argument in the host's pinned memory."""

    @classmethod
    def like(cls, values: Any) -> "Pinned":
        return cls(values.shape, values.dtype)


class Program(NamedTuple):
    jitted: Any
    arguments: tuple[Any, ...]
    in_place: Any = None  # The arrays that it must overwrite, and not copy.

    def trace(self) -> jax.stages.Traced:
        (gpu,) = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices

        def placed(leaf: Any) -> Any:
            if not hasattr(leaf, "shape"):
                return leaf
            memory = "pinned_host" if isinstance(leaf, Pinned) else "device"
            place = jax.sharding.SingleDeviceSharding(gpu, memory_kind=memory)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place)

        return self.jitted.trace(*jax.tree.map(placed, self.arguments))


def programs_of(config: Config) -> Iterator[tuple[str, Program]]:
    """Yields the calls that a run of this config makes on a GPU, with the arguments that the run gives them."""
    spec = atari_environment("Pong") if config.offline else online_environment(config)
    config = settle(config, spec, None, inherits=False)
    agent, runner, stack, shape = config.agent, config.runner, spec.stack_size, spec.observation_shape
    if not agent.network:
        return
    compute = Compute("accelerator", command_buffers=runner.command_buffers)
    policy = Policy(agent, spec, compute)
    learner = Learner(agent, config.optimizer, policy, 0)
    state, size = learner.state_shapes(), runner.num_eval_envs if config.offline else runner.num_envs

    def frames(*leading: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*leading, *shape), spec.observation_dtype)

    settings = None, not config.offline, np.zeros(2, np.uint32) if policy.is_random else None
    if size == 1:
        yield "acting", Program(policy._preferences, (state.online, Pinned.like(frames(1, stack)), *settings))
    else:
        stacks = [*[frames(size)] * (stack - 1), Pinned.like(frames(size))], np.zeros(size, np.int32)
        yield "acting", Program(policy._from_stacks, (state.online, *stacks, *settings))

    updates, width = (
        max(1, size // agent.update_period),
        stack + 1 if agent.longest_horizon == 1 else 2 * stack,
    )
    lookup = device.DeviceFrames(TILES, NUMBERS, shape).lookup() if spec.kind == "atari" else None
    if config.offline:
        updates = _round_size(agent, runner.training_steps // agent.update_period, compute)
    elif agent.uses_rollouts:
        updates, width = agent.rollout_epochs * agent.rollout_length * size // agent.batch_size, stack
        lookup = jax.tree_util.Partial(
            lambda table, ids: table[ids], frames(1 + size * (agent.rollout_length + stack - 1))
        )
    count = updates * agent.batch_size
    packed = pack(Transitions(np.zeros((count, width)), *np.zeros((5, count))), has_ids=bool(lookup))
    arguments = (
        state._replace(target=None),
        state.target,
        None if lookup else frames(count, width),
        Pinned.like(packed),
        lookup,
    )
    yield "learning", Program(learner._several, arguments, (state.online, state.optimizer))


def shipped_programs() -> Iterator[tuple[str, Program]]:
    for ring, rows in (("tiles", TILES), ("frames", NUMBERS)):
        page = jax.ShapeDtypeStruct((256, rows.shape[1]), rows.dtype)
        yield f"the replay: writing {ring}", Program(device._write, (rows, np.uint32(0), page), rows)
    files = sorted(path.relative_to(ROOT / "configs") for path in (ROOT / "configs").rglob("*.gin"))
    for path, bindings in [
        *((path, []) for path in files),
        (Path("dqn.gin"), ["Runner.command_buffers=True"]),
    ]:
        offline = path.parts[0] == "offline"
        before = ["configs/dqn.gin"] if path.stem == "fine_tune" else []  # It names no agent of its own.
        config = load_config([*before, f"configs/{path}"], bindings, offline=offline)
        with config.activated():
            for name, program in programs_of(config):
                yield f"{' with '.join([str(path), *bindings])}: {name}", program


class Compiled(NamedTuple):
    launches: int  # The kernels, library calls and command buffers that the host starts. A loop's count once.
    problems: list[str]


def inspect(program: Program, lowered: jax.stages.Lowered) -> Compiled:
    with tempfile.TemporaryDirectory() as folder:
        memory = lowered.compile({"xla_dump_to": folder, **QUICKLY}).memory_analysis()
        thunks = max(Path(folder).glob("*thunk_sequence*.txt"))  # The one after the passes, if any.
        launches = count_launches(thunks.read_text())
    problems = []
    if memory.alias_size_in_bytes < (wanted := size_of(program.in_place)):
        problems.append(f"it overwrites only {memory.alias_size_in_bytes:,} of its {wanted:,} bytes in place")
    own = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    if own >= size_of(TILES):
        problems.append(f"it needs {own:,} bytes of its own, so it copies the replay")
    return Compiled(launches, problems)


def count_launches(thunks: str) -> int:
    """Counts the lines of XLA's list of a call's steps, but for those that are indented within a command buffer."""
    count, buffer_depth = 0, None
    for indent, kind in re.findall(r"^( *)\d+: (k\w+)", thunks, re.MULTILINE):
        if buffer_depth is None or len(indent) <= buffer_depth:
            count += kind not in ("kWhile", "kSequential")
            buffer_depth = len(indent) if kind == "kCommandBuffer" else None
    assert count, "XLA's list has a new form."
    return count


def check(
    programs: Iterable[tuple[str, Program]], most_launches: Mapping[str, int] | None
) -> dict[str, Compiled]:
    """Compiles each distinct program once, and prints what it finds."""
    known: dict[tuple[str, bool], Compiled] = {}
    results = {}
    for name, program in programs:
        traced = program.trace()
        if calls := re.findall(r"\b(\w*callback|debug_print|infeed|outfeed)\[", str(traced.jaxpr)):
            # It would need a real GPU to compile.
            launches, problems = (0, [f"it calls back to the host, in {calls[0]}"])
        else:
            lowered = traced.lower()
            if (key := (lowered.as_text(), "command_buffers" in name)) not in known:
                known[key] = inspect(program, lowered)
            launches, problems = known[key]
        if most_launches is not None and launches > (most := most_launches.get(name, 0)):
            problems = [*problems, f"its launches have grown from {most}"]
        print(
            f"{name:58}{launches:4} launches",
            *(f"FAILED: {problem}" for problem in problems),
            sep="  ",
            flush=True,
        )
        results[name] = Compiled(launches, problems)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--update", action="store_true", help=f"write the numbers of launches to {LAUNCHES.name}"
    )
    updates = parser.parse_args().update
    results = check(shipped_programs(), None if updates else json.loads(LAUNCHES.read_text()))
    if updates:
        LAUNCHES.write_text(
            json.dumps({name: found.launches for name, found in results.items()}, indent=1) + "\n"
        )
    return int(any(found.problems for found in results.values()))


if __name__ == "__main__":
    sys.exit(main())
