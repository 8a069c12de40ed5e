"""The report: one self-contained HTML page about runs, and a table with a row for each."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from batch_rl.dataset.discovery import PathLike, find_runs, full_path
from batch_rl.dataset.files import check_output, output_file
from batch_rl.system.progress import OnProgress
from batch_rl.tools.report._page import render_page
from batch_rl.tools.report._runs import RunSummary, read_run, to_csv


def write_report(
    paths: Sequence[PathLike], page: PathLike, table: PathLike | None, on_progress: OnProgress
) -> Iterator[Path]:
    """Reports on the runs under `paths`. Yields each file as soon as it is written."""
    check_output(full_path(page), ".html")
    if table:
        check_output(full_path(table), ".csv")
    folders = dict.fromkeys(folder for path in paths for folder in find_runs(path))
    runs: list[RunSummary] = []
    for folder in folders:
        on_progress(len(runs) / len(folders) / 2, "reading runs")
        runs.append(read_run(folder))
    yield _write(full_path(page), render_page(runs, lambda share: on_progress((1 + share) / 2, "drawing")))
    if table:
        yield _write(full_path(table), to_csv(runs))


def _write(path: Path, text: str) -> Path:
    with output_file(path) as temporary:
        temporary.write_text(
            text, encoding="utf-8", errors="replace"
        )  # A folder's name need not be valid text.
    return path
