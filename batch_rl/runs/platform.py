"""Describes a run's platform: the hardware, libraries and user code on which its exact results depend.

The manifest records the platform of every iteration.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from batch_rl.storage.manifest import differences
from batch_rl.system.machine import allotted_cores, cpu_name, library_versions

if TYPE_CHECKING:
    from batch_rl.agents.compute import Compute


def describe_platform(compute: "Compute", own: Mapping[str, str]) -> dict[str, Any]:
    """Describes the current platform. `own` adds checksums of the user's code, under keys like "code:my_agents"."""
    # Imported here, so that the commands that only compare platforms need no JAX.
    import jax

    from batch_rl.kernels.paths import instruction_set

    return {
        "cpu": cpu_name(),
        "cores": allotted_cores(),
        "device": jax.devices()[0].device_kind,
        "compute_path": f"sparse ({instruction_set()})" if compute.path == "sparse" else compute.path,
        "precision": compute.precision,
        "deterministic": compute.deterministic,
        **library_versions(),
        **own,
    }


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Returns a phrase for each difference between two platforms. Keys that `old` did not record are ignored."""
    if old.get("device", "cpu") != "cpu":
        old = {"precision": "default", **old}  # Version 0.1 left it to JAX.
    unchanged = {key: old[key] for key in old.keys() & {"protocol"}}  # It only restates the settings.
    return differences(old, {key: value for key, value in new.items() if key in old} | unchanged)
