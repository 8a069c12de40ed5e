"""The report on a set of runs: one self-contained HTML page, and tables and figures for a paper."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from batch_rl.console.output import say
from batch_rl.console.progress import OnProgress
from batch_rl.console.wording import counted
from batch_rl.errors import UserError
from batch_rl.report import _tables
from batch_rl.report._comparison import Comparison
from batch_rl.report._figures import plots_across_games, plots_of_games
from batch_rl.report._notes import notes_on
from batch_rl.report._options import Evaluation, parse_normalize
from batch_rl.report._page import render_page
from batch_rl.report._places import run_names
from batch_rl.report._runs import read_runs
from batch_rl.report._statistics import AGGREGATES
from batch_rl.storage.discovery import (
    SURVEY_DEPTH,
    PathLike,
    find_runs_and_copies,
    full_path,
    named_folder,
    run_folders,
)
from batch_rl.storage.files import check_output, output_file

_SUMMARY_TYPES = (".csv", ".tex", ".md")


class Outputs(NamedTuple):
    """Where a report goes. Each field is the flag of `batch-rl report` that has its name."""

    output: PathLike
    csv: PathLike | None = None
    summary: Sequence[PathLike] = ()
    figures: PathLike | None = None

    def check(self) -> None:
        """Refuses a wrong name before any run is read."""
        files = [(full_path(self.output), ".html"), *[(full_path(self.csv or ""), ".csv")] * bool(self.csv)]
        for path in map(full_path, self.summary):
            if path.suffix.lower() not in _SUMMARY_TYPES:
                raise UserError(f"--summary cannot be called {path.name}. End its name in .csv, .tex or .md.")
            files.append((path, path.suffix.lower()))
        for path, suffix in files:
            if path.is_dir():
                raise UserError(
                    f"{path} is a folder. Put the paths before the flags, and give this one a file's name."
                )
            if [other for other, _ in files].count(path) > 1:
                raise UserError(f"Two of the report's files would be called {path}. Rename one.")
            check_output(path, suffix)
        if self.figures and os.path.isfile(folder := full_path(self.figures)):
            raise UserError(f"--figures names a folder, and {folder} is a file. Choose another name.")


class Report:
    """Reads and compares the runs under `paths` as it is built. `normalize` and `evaluation` are the flags' text."""

    def __init__(
        self, paths: Sequence[PathLike], normalize: str | None, evaluation: str, on_progress: OnProgress
    ):
        choices = None if normalize is None else parse_normalize(normalize), Evaluation(evaluation)
        named = [named_folder(path) for path in paths]
        found, copies = find_runs_and_copies(named, SURVEY_DEPTH)
        launched = dict.fromkeys(run for folder in named for run in run_folders(folder, SURVEY_DEPTH))
        unstarted = [run for run in launched if not run.manifest.exists()]
        names = run_names((run.root for run in (*dict(found), *copies, *unstarted)), named)
        runs = read_runs(found, copies, names, lambda share: on_progress(share / 4, "reading runs"))
        self._on_progress = on_progress
        self.comparison = Comparison(
            runs, *choices, lambda share: on_progress((1 + share) / 4, "scoring runs")
        )
        self.notes = notes_on(
            self.comparison,
            [names[run.root] for run in unstarted],
            {names[copy.root]: names[run.root] for copy, run in copies.items()},
        )

    @property
    def text(self) -> str:
        """The result in brief, for the terminal."""
        tables = _tables.terminal_tables(self.comparison)
        return "\n".join([self.comparison.method, *tables, *(f"Note: {note}" for note in self.notes)])

    def write(self, outputs: Outputs) -> Iterator[Path]:
        """Yields each file, or the folder of figures, as soon as it is written. The quick ones come first."""
        comparison = self.comparison
        if outputs.csv:
            yield _write(outputs.csv, _tables.to_csv([_tables.run_row(r) for r in comparison.results]))
        for path in outputs.summary:
            yield _write(path, self._summary(full_path(path).suffix.lower()))
        if outputs.figures:
            yield self._write_figures(full_path(outputs.figures))
        page = render_page(
            comparison, self.notes, lambda share: self._on_progress((3 + share) / 4, "drawing the page")
        )
        yield _write(outputs.output, page)

    def _summary(self, suffix: str) -> str:
        if suffix == ".csv":
            return _tables.to_csv(_tables.experiment_rows(self.comparison))
        convert = _tables.to_tex if suffix == ".tex" else _tables.to_markdown
        return convert(_tables.game_table(self.comparison), self.notes)

    def _write_figures(self, folder: Path) -> Path:
        plots = [*plots_across_games(self.comparison), *plots_of_games(self.comparison)]
        if not plots:
            raise UserError("There is nothing to draw for --figures, since no run has been evaluated yet.")
        for number, plot in enumerate(plots):
            self._on_progress((2 + number / len(plots)) / 4, "drawing figures")
            _write(folder / f"{plot.name}.pdf", plot.render("pdf"))
            _write(folder / f"{plot.name}.csv", _tables.to_csv(plot.rows))
        bands = (
            "Bars and bands are 95% stratified bootstrap intervals, except in games/, where a band goes from the "
            "lowest seed's raw score to the highest's."
        )
        lines = [self.comparison.method, bands, _tables.marks_caption(self.comparison), *self.notes]
        _write(folder / "captions.txt", "".join(f"{line}\n" for line in lines if line))
        ours = [folder / f"{name}.pdf" for name in ("improvement", "iqm_curve", "profile", *AGGREGATES)]
        written = {folder / f"{plot.name}.pdf" for plot in plots}
        if stale := [
            p for p in (*ours, *sorted(folder.glob("games/*.pdf"))) if p.exists() and p not in written
        ]:
            say(f"Note: {counted(len(stale), 'PDF')} there came from an earlier report, such as {stale[0]}.")
        return folder


def _write(path: PathLike, content: str | bytes) -> Path:
    with output_file(full_path(path)) as temporary:
        # A folder's name need not be valid text.
        temporary.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
    return full_path(path)
