"""Reads and writes checkpoints and policies. Each is an `.npz` file of named arrays and one JSON record.

JAX is imported only inside the functions that need it, so that `verify` and `repair` do not wait for it to load.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batch_rl.errors import UserError
from batch_rl.storage.files import atomic_write, parsing
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.migrations import FORMAT, check_version, upgrade_record
from batch_rl.storage.npy import read_archive, write_archive
from batch_rl.storage.records import Record, from_fields, parse_json, to_fields
from batch_rl.system.arrays import Array
from batch_rl.usercode.modules import short_checksum


class Saved(NamedTuple):
    """The arrays of a checkpoint or policy file."""

    path: Path
    arrays: dict[str, Array]

    def tree(self, prefix: str, shapes: Any) -> Any:
        """Puts the arrays under `prefix` on the device, as a pytree with the structure of `shapes`."""
        import jax

        leaves = []
        for name, wanted in named_leaves(prefix, shapes).items():
            array = self.arrays.get(name)
            shape = jax.eval_shape(_storable, wanted) if _is_odd(wanted) else wanted
            if array is None or (array.shape, array.dtype) != (shape.shape, shape.dtype):
                found = "nothing" if array is None else f"{array.dtype}{list(array.shape)}"
                raise UserError(
                    f"{self.path} does not fit this agent: for {name} it holds {found}, not "
                    f"{shape.dtype}{list(shape.shape)}. Use the network and game that it was saved with."
                )
            leaves.append(_restored(jax.numpy.array(array), wanted))  # A copy, which updates may overwrite.
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    def checksum(self, prefix: str) -> str:
        """Returns a checksum of the arrays under `prefix`, which is the same whichever file holds them."""
        names = sorted(name for name in self.arrays if name.startswith(f"{prefix}/"))
        return short_checksum(b"".join(self.arrays[name].tobytes() for name in names))


def named_leaves(prefix: str, tree: Any) -> dict[str, Any]:
    """Flattens a pytree into a dict whose keys are `prefix` and each leaf's path, joined by slashes."""
    import jax

    return {
        f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}": leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def named_arrays(prefix: str, tree: Any) -> dict[str, Array]:
    import jax

    return jax.device_get({name: _storable(leaf) for name, leaf in named_leaves(prefix, tree).items()})


def _is_odd(leaf: Any) -> bool:
    """Whether a leaf has a dtype that `.npy` cannot store, such as a random key or bfloat16 in an optimiser."""
    return getattr(leaf.dtype, "kind", "V") == "V"


def _storable(leaf: Any) -> Any:
    import jax

    if jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(leaf)
    return leaf.astype("float32") if _is_odd(leaf) else leaf


def _restored(array: Any, wanted: Any) -> Any:
    import jax

    if jax.numpy.issubdtype(wanted.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(array)
    return array.astype(wanted.dtype)


def save(folder: RunFolder, path: Path, record: object, arrays: Mapping[str, Array]) -> None:
    text = json.dumps({"format_version": FORMAT, "arrays": sorted(arrays), **to_fields(record)})
    with atomic_write(folder, path) as file:
        write_archive(file, {"record": np.frombuffer(text.encode(), np.uint8), **arrays}, compress=False)


def load(path: Path, kind: type[Record]) -> tuple[Record, Saved]:
    """Returns a file's record, which must be of this `kind`, and its arrays."""
    arrays = read_archive(path)
    with parsing(path):
        fields = parse_json(arrays.pop("record").tobytes())
        check_version(fields["format_version"], path)
        if fields["arrays"] != sorted(arrays):
            raise ValueError("arrays are missing")
        return from_fields(upgrade_record(fields), kind), Saved(path, arrays)
