"""Reads the state of runs from their folders, however they were started, and shows it as a table."""

import collections
import functools
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from batch_rl.console.table import table_lines
from batch_rl.console.wording import format_duration, plain
from batch_rl.errors import UserError
from batch_rl.jobs._job import JobRecord, read_record
from batch_rl.jobs.request import MAX_JOBS
from batch_rl.jobs.slurm.commands import queued_jobs
from batch_rl.storage.compact import is_compact
from batch_rl.storage.discovery import PathLike, named_folder, survey_runs
from batch_rl.storage.faults import by_cause, missing_errors, unlisted_error
from batch_rl.storage.files import FileError, damaged
from batch_rl.storage.layout import RunFolder, numbered_files
from batch_rl.storage.lock import is_alive, read_status
from batch_rl.storage.manifest import read_manifest
from batch_rl.storage.metrics_file import Metrics, read_metrics

_SILENT_SECONDS = 900  # A live run that takes no step for this long is stalled.
_TAIL_BYTES = 8192
_QUEUE_SECONDS = 10  # The longest wait for squeue.

State = Literal["finished", "running", "stalled", "failed", "not started"]
# Returns the ids in Slurm's queue, or None if that cannot be read from here.
Queue = Callable[[], set[str] | None]


class RunState(NamedTuple):
    name: str
    path: str
    state: State
    iteration: int  # The number of iterations that have finished.
    num_iterations: int | None
    steps_per_second: float | None
    latest_return: float | None
    seconds_left: float | None
    detail: str
    unreadable: bool = False  # Whether a file that tells its state is damaged, or past a limit.

    @property
    def setting(self) -> str:
        """The part of the run's name that gives its sweep's values, such as "Agent.gamma=0.9".

        It is empty for a run that is in no sweep.
        """
        parts = self.name.split("/")[:-1]
        return "/".join(parts[: max((n + 1 for n, part in enumerate(parts) if "=" in part), default=0)])


def read_states(path: PathLike) -> list[RunState]:
    """Returns the state of each run under `path`. Each is named by its folder, relative to `path`."""
    root, queue = named_folder(path), functools.cache(_read_queue)
    names = {folder: str(folder.root.relative_to(root)) for folder in survey_runs(root)}
    return [read_state(folder, root.name if name == "." else name, queue) for folder, name in names.items()]


def _read_queue() -> set[str] | None:
    try:
        return queued_jobs(everyones=True, seconds=_QUEUE_SECONDS)  # The runs may be a colleague's.
    except UserError:
        return None


class _Progress(NamedTuple):
    done: int = 0  # Iterations.
    planned: int | None = None
    shards: Sequence[int] = ()  # Their numbers.
    written: float = 0  # When the manifest last changed.
    has_metrics: bool = True  # Derived data has planned iterations, but nothing trains or evaluates.


def _read_progress(folder: RunFolder) -> _Progress:
    try:
        file = folder.manifest.stat()
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not folder.iteration_files():
            return _Progress()
        raise damaged(folder.manifest, error) from error
    return _read_once(folder, file.st_mtime, (file.st_ino, file.st_size, file.st_ctime_ns))


@functools.lru_cache(MAX_JOBS)
def _read_once(folder: RunFolder, written: float, _version: object) -> _Progress:
    """Reads a manifest only when it has changed, since the launcher's live table asks every second."""
    manifest = read_manifest(folder)
    shards = [shard.index for shard in manifest.shards]
    has_metrics = bool(manifest.settings)
    return _Progress(manifest.iterations, manifest.planned_iterations, shards, written, has_metrics)


def _fault(folder: RunFolder, done: int, shards: Sequence[int]) -> str | None:
    """Describes any missing or unlisted files of a run. It goes by names alone, while `verify` reads the files."""
    missing = folder.missing_files(shards)
    if missing and is_compact(folder, read_manifest(folder)):
        missing = [path for path in missing if "observation_ckpt" not in path.name]
    if missing:
        return by_cause(folder, missing_errors(missing))[0]
    newest = max((number for number, _ in numbered_files(folder.checkpoints)), default=0)
    if newest > done or folder.sidecar(done + 1).exists():
        return str(unlisted_error(folder, done) or "")
    return None


def read_state(folder: RunFolder, name: str, queue: Queue = lambda: None) -> RunState:
    """Returns a run's state. A run whose files cannot be read has failed, so that it hides no other."""
    record = read_record(folder)
    try:
        run = _read_state(folder, name, record, queue)
    except UserError as error:
        detail = str(error).replace(str(folder.manifest), folder.manifest.name)
        missing = isinstance(error, FileError) and error.missing
        run = RunState(name, str(folder.root), "failed", 0, None, None, None, None, detail, not missing)
    if record.damage:
        return run._replace(detail=f"{run.detail} {record.damage}".strip(), unreadable=True)
    return run


def _read_state(folder: RunFolder, name: str, record: JobRecord, queue: Queue) -> RunState:
    status = read_status(folder)
    done, planned, shards, written, has_metrics = _read_progress(folder)
    last = (read_metrics(folder, _TAIL_BYTES) or [Metrics()])[-1]
    rate, left = last.get("train_steps_per_second"), None
    score = last.get("train_return", last.get("eval_return"))
    launched = record.launch_time
    if launched > (written if planned else 0):  # The launch has the newer plan.
        planned = record.iterations or planned
    reported = not has_metrics or last.get("iteration") == done - 1
    complete = done > 0 and (planned is None or (done >= planned and reported))
    state: State
    if status and is_alive(status):
        silent = time.time() - (status.progress_time or status.heartbeat)
        state, detail = "running", "evaluating" if status.phase == "evaluating" else ""
        if silent > _SILENT_SECONDS:
            state, detail = "stalled", f"no step for {format_duration(silent)}"
        rate, left = status.steps_per_second or rate, status.seconds_left
        score = score if status.latest_return is None else status.latest_return
    elif problem := _fault(folder, done, shards):
        state, detail = "failed", problem
    elif complete:
        state, detail = "finished", ""
    elif record.error and (not status or record.error_time >= status.heartbeat):
        state, detail = "failed", record.error
    elif not status or launched > status.heartbeat:
        state = "stalled" if done else "not started"
        detail = _slurm_advice(record, queue) or ("not yet resumed" if done else "")
    elif status.state == "failed":
        state, detail = "failed", status.error or ""
    else:
        cause = "its process is gone" if status.state == "running" else "stopped"
        again = "Launch again" if launched else "Run its command again"
        state, detail = "stalled", _slurm_advice(record, queue) or f"{cause}. {again} to resume it."
    rate, score, left = map(_figure, (rate, score, left))
    return RunState(name, str(folder.root), state, done, planned, rate, score, left, detail)


def _figure(value: object) -> float | None:
    """Returns a number from a run's files, or None if it is not one that a table could show."""
    return value if isinstance(value, int | float) and abs(value) < 1e30 else None


def _slurm_advice(record: JobRecord, queue: Queue) -> str | None:
    """Says whether Slurm will take up a run that is not running, and if not, what to do."""
    if not (job := record.slurm_job):
        return None
    if (queued := queue()) is None:
        return f"submitted as Slurm job {job}. If that has left the queue, launch again to resume it."
    if job in queued:
        return f"in the queue as Slurm job {job}"
    return f"Slurm job {job} has left the queue, as when cancelled or preempted. Launch again to resume it."


def format_table(runs: Sequence[RunState], max_rows: int | None = None) -> str:
    """Formats a row for each run, under a heading for each setting of a sweep, and then a line of totals.

    `max_rows` counts the headings too. When rows must be left out, those of running and failed runs are kept.
    """
    shown = set(runs) if max_rows is None else _most_urgent(runs, max_rows)
    settings: dict[str, list[RunState]] = {"": []}  # Runs that are in no sweep come first.
    for run in runs:
        settings.setdefault(run.setting, []).append(run)
    header = ["run", "state", "iterations", "steps/s", "return", "left", ""]
    heading, *rest = table_lines([header, *map(_cells, shown)], right=[2, 3, 4, 5])
    lines, row_of = [heading], dict(zip(shown, rest, strict=True))
    for setting, group in settings.items():
        rows = [row_of[run] for run in group if run in shown]
        if setting and rows:
            lines.append(f"{plain(setting)}: {_totals(group)}")
        lines += rows
    return "\n".join([*lines, _totals(runs)])


def _most_urgent(runs: Sequence[RunState], max_rows: int) -> set[RunState]:
    shown: set[RunState] = set()
    headings: set[str] = set()
    for run in sorted(runs, key=lambda run: {"running": 0, "failed": 1}.get(run.state, 2)):
        headings |= {run.setting} - {""}
        if shown and len(shown) + 1 + len(headings) > max_rows:
            break
        shown.add(run)
    return shown


def _cells(run: RunState) -> list[str]:
    name = f"  {run.name[len(run.setting) + 1 :]}" if run.setting else run.name
    progress = f"{run.iteration}/{run.num_iterations}" if run.num_iterations else str(run.iteration)
    rate = "" if run.steps_per_second is None else f"{run.steps_per_second:,.0f}"
    score = "" if run.latest_return is None else f"{run.latest_return:,.1f}"
    left = "" if run.seconds_left is None else format_duration(run.seconds_left)
    return [name, run.state, progress, rate, score, left, " ".join(run.detail.split())]


def _totals(runs: Sequence[RunState]) -> str:
    counts = collections.Counter(run.state for run in runs)
    return ", ".join(f"{count} {state}" for state, count in counts.items())
