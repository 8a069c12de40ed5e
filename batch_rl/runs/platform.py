"""What a run's bytes depend on, besides its config. Each shard and checkpoint records it."""

from typing import Any

import jax

from batch_rl.kernels.paths import instruction_set
from batch_rl.system.machine import core_ids, cpu_name, library_versions


def describe_platform(compute_path: str) -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "cores": len(core_ids()),
        "device": jax.devices()[0].device_kind,
        "compute_path": f"sparse ({instruction_set()})" if compute_path == "sparse" else compute_path,
        **library_versions(),
    }
