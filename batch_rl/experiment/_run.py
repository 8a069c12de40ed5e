"""Starts a run: checks its folder, prints what it will do, and holds the lock while the loop runs."""

import contextlib
from collections.abc import Callable, Sequence

from batch_rl.dataset._discovery import PathLike
from batch_rl.dataset._layout import RunFolder
from batch_rl.dataset._lock import RunLock
from batch_rl.experiment._loop import Loop, Trainer
from batch_rl.experiment._machine import describe_platform, unused_gpu_note
from batch_rl.experiment._program import stop_on_signals
from batch_rl.experiment._store import Store, existing_run, run_folder
from batch_rl.experiment._wording import counted, on_or_off


def print_header(trainer: Trainer, details: Sequence[str]) -> None:
    config, spec, compute = trainer.config, trainer.policy.spec, trainer.policy.compute
    platform = describe_platform(compute.path)
    cores = counted(platform["cores"], "core")
    lines = [
        f"Game: {spec.game}   Sticky actions: {on_or_off(spec)}   "
        f"Agent: {config.agent.name}   Seed: {config.runner.seed}",
        f"Device: {platform['device']} ({cores})   Compute path: {platform['compute_path']}",
        *details,
        *(f"Note: {note}" for note in (unused_gpu_note(), compute.note, *config.notes) if note),
    ]
    print("\n".join(lines), flush=True)


def launch(
    make_trainer: Callable[[RunFolder | None], Trainer], base_dir: PathLike | None, *, dry_run: bool = False
) -> None:
    """Runs an experiment in `base_dir`, or only checks and prints it."""
    folder = run_folder(base_dir) if base_dir or not dry_run else None
    trainer = make_trainer(folder)
    if folder:
        existing_run(folder, trainer.manifest)  # Before the lock, so that a refusal writes nothing.
    print_header(trainer, [f"Output folder: {folder.root if folder else 'none yet'}", *trainer.describe()])
    if folder and not dry_run:
        _run(trainer, folder)
    else:
        print(f"\n{trainer.config.text}", end="")


def _run(trainer: Trainer, folder: RunFolder) -> None:
    """Runs the iterations that the folder lacks."""
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context(RunLock(folder))
        stop = stack.enter_context(stop_on_signals())
        store = Store(folder, lock, trainer.manifest)
        stack.callback(trainer.close)
        Loop(trainer, store, lock, stop, stack).run()
    print(f"Finished {counted(store.manifest.iterations, 'iteration')} in {folder.root}", flush=True)
