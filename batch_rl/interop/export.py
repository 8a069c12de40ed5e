"""Exports datasets: chooses the format, and keeps runs apart where the format has runs."""

import shutil
from collections.abc import Callable

from batch_rl.dataset.arguments import check_positive
from batch_rl.dataset.discovery import PathLike, full_path, named_folder
from batch_rl.dataset.index import Run
from batch_rl.dataset.layout import SHARD_FIELDS, RunFolder
from batch_rl.dataset.manifest import write_manifest
from batch_rl.dataset.reader import open_runs, read_runs
from batch_rl.dataset.shard import Shard
from batch_rl.errors import UserError
from batch_rl.interop._export_2019 import export_2019
from batch_rl.interop._export_minari import dataset_id, export_minari
from batch_rl.interop._old_shards import MAX_ROWS
from batch_rl.interop._staging import staged_folder


def export(
    source: PathLike,
    destination: PathLike,
    format_name: str,
    *,
    subset: str,
    seed: int,
    shard_rows: int,
    on_progress: Callable[[float], None],
) -> list[str]:
    """Returns lines that say what was written."""
    check_positive(shard_rows=shard_rows)
    if shard_rows > MAX_ROWS:
        raise UserError(f"--shard_rows must be at most {MAX_ROWS:,}.")
    if format_name == "compact" and subset != "all":
        raise UserError(
            "A compact export holds whole runs, since some games remember earlier episodes. Drop --subset."
        )
    runs = read_runs(source)
    final = full_path(destination)
    if format_name == "minari":
        name = dataset_id(final)
        data = open_runs(runs).subset(subset, seed)
        with staged_folder(final, [folder.root for folder, _ in runs]) as staging:
            export_minari(data, staging, name, on_progress)
        return [f"{final}: {data.num_steps:,} steps in {data.num_episodes:,} episodes"]

    lines = []
    with staged_folder(final, [folder.root for folder, _ in runs]) as staging:
        for number, run in enumerate(runs):

            def show(share: float, done: int = number) -> None:
                on_progress((done + share) / len(runs))

            place = run[0].root.relative_to(named_folder(source))
            (staging / place).mkdir(parents=True, exist_ok=True)
            if format_name == "compact":
                _export_compact(run, RunFolder(staging / place), show)
                lines.append(
                    f"{final / place}: {run[1].num_steps:,} steps, without frames. `batch-rl rebuild` restores them."
                )
                continue
            data = open_runs([run]).subset(subset, seed)
            rows = export_2019(data, staging / place, shard_rows, format_name == "d4rl_atari", show)
            shards = f"{-(-rows // shard_rows)} shards of {shard_rows:,} rows"
            if rows < shard_rows:
                shards = (
                    f"one shard of only {rows:,} rows, which tools that expect {shard_rows:,} will refuse"
                )
            lines.append(f"{final / place}: {data.num_steps:,} steps in {shards}")
    return lines


def _export_compact(run: Run, target: RunFolder, on_progress: Callable[[float], None]) -> None:
    folder, manifest = run
    if "start_state" in manifest.missing:
        raise UserError(
            f"{folder.root} has no emulator states, so its frames could never be rebuilt. Use another format."
        )
    target.replay_logs.mkdir()
    target.meta.mkdir()
    for done, info in enumerate(manifest.shards):
        shard = Shard(folder, manifest, info)  # Read before it is copied, so that damage is not published.
        for field in SHARD_FIELDS[1:]:
            shard.read_array(field)
            shutil.copyfile(folder.shard_file(field, info.index), target.shard_file(field, info.index))
        shard.read_sidecar(*(name for name in info.checksums if name not in SHARD_FIELDS))
        shutil.copyfile(folder.sidecar(info.index), target.sidecar(info.index))
        on_progress((done + 1) / len(manifest.shards))
    for path in (folder.config, folder.metrics):
        if path.exists():
            shutil.copyfile(path, target.root / path.name)
    write_manifest(target, manifest)
    target.staging.rmdir()
