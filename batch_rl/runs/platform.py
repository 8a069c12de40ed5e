"""Describes a run's platform: the hardware, libraries and user code on which its exact results depend.

The manifest records the platform of every iteration.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from batch_rl.storage.manifest import differences
from batch_rl.storage.provenance import Platform
from batch_rl.system.machine import allotted_cores, cpu_name, library_versions

if TYPE_CHECKING:
    from batch_rl.agents.compute import Compute


def describe_platform(compute: "Compute", code: Mapping[str, str]) -> Platform:
    """Describes the current platform. `code` has a checksum of each of the user's own modules."""
    # Imported here, so that the commands that only compare platforms need no JAX.
    import jax

    from batch_rl.kernels import native

    return Platform(
        cpu=cpu_name(),
        cores=allotted_cores(),
        device=jax.devices()[0].device_kind,
        compute_path=f"sparse ({native.load().instruction_set})"
        if compute.path == "sparse"
        else compute.path,
        precision=compute.precision,
        deterministic=compute.deterministic,
        versions=library_versions(),
        code=dict(code),
    )


def changes(old: Platform, new: Platform) -> list[str]:
    """Returns a phrase for each difference between two platforms. What `old` did not record is ignored."""
    before = old.facts()
    return differences(before, {name: value for name, value in new.facts().items() if name in before})
