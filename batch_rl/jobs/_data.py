"""Makes sure that what a job learns from does not depend on when it starts."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from batch_rl.console.wording import counted
from batch_rl.errors import UserError
from batch_rl.jobs._job import Job
from batch_rl.jobs.status import read_state
from batch_rl.runs.survey import is_kept_as_data
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import is_alive, read_status
from batch_rl.storage.manifest import Run, read_manifest


def names_its_shards(subset: str) -> bool:
    """Whether a subset begins by naming shards. It then holds the same steps however many more are written."""
    return "".join(subset.lower().split()).startswith("shards:")


def is_running(folder: RunFolder) -> bool:
    status = read_status(folder)
    return status is not None and is_alive(status)


def _unfinished(folder: RunFolder) -> str | None:
    """Says how far a run has got if it is to grow, and otherwise returns None."""
    run = read_state(folder, "")
    if run.num_iterations is None:
        return "is still being written" if is_running(folder) else None
    if run.iteration < run.num_iterations:
        return f"has finished only {run.iteration} of its {counted(run.num_iterations, 'iteration')}"
    return None


def refuse_unfinished(runs: Sequence[Run], subset: str) -> None:
    """Raises UserError if any of the runs is to grow. The message has a subset that all of them could give now."""
    for folder, found in runs:
        # A published copy of a run that was stopped early lacks iterations too, but nothing can add them.
        if (progress := _unfinished(folder)) and (is_running(folder) or not is_kept_as_data(folder, found)):
            first = max(manifest.shards[0].index for _, manifest in runs)
            last = min(manifest.shards[-1].index for _, manifest in runs)
            named = f"shards:{first}-{last}" + ("" if subset == "all" else f"+{subset}")
            raise UserError(
                f"{folder.root} {progress}, so jobs would learn from whatever each finds when it starts. Let it "
                f"finish, or give them all the same shards with {shlex.quote(f'--subset={named}')}."
            )


def refuse_running(path: Path) -> None:
    """Raises UserError if a run whose policy a job would take is still training."""
    if is_running(folder := RunFolder(path)) and (progress := _unfinished(folder)):
        raise UserError(f"{path} {progress}, and is still training. Let it finish, or stop it.")


def changed_data(job: Job) -> str | None:
    """Returns why a job may not begin, if its data has gained shards since the launch, and otherwise None."""
    if not job.data or read_state(job.folder, job.name).iteration:
        return None  # A run that has begun keeps to its shards.
    for path, shards in job.data:
        try:
            now = len(read_manifest(RunFolder(Path(path))).shards)
        except UserError as error:
            return str(error)
        if now != shards:
            return (
                f"{path} had {counted(shards, 'shard')} at the launch and now has {now}, so this job would "
                "learn from other data than those before it. Launch again to take it as it is now."
            )
    return None
