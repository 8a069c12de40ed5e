"""The report on a set of runs: one self-contained HTML page, and tables and figures for a paper."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from batch_rl.console.output import say
from batch_rl.console.progress import tracked
from batch_rl.console.table import table_lines
from batch_rl.console.wording import counted
from batch_rl.errors import UserError
from batch_rl.report import _tables
from batch_rl.report._comparison import Comparison
from batch_rl.report._figures import Plot, plots_across_games, plots_of_games
from batch_rl.report._formats import to_csv, to_markdown, to_tex
from batch_rl.report._notes import notes_on
from batch_rl.report._page import render_page
from batch_rl.report._results import Evaluation
from batch_rl.report._runs import read_runs
from batch_rl.report._scales import parse_normalize
from batch_rl.report._statistics import AGGREGATES
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.storage.files import check_output, output_file

_MOST_LATER_ROWS = 12  # In the terminal. The page has them all.


class Outputs(NamedTuple):
    """Where a report goes. Each field is the flag of `batch-rl report` that has its name."""

    output: PathLike
    csv: PathLike | None = None
    summary: Sequence[PathLike] = ()
    figures: PathLike | None = None

    def check(self) -> None:
        """Refuses a wrong name before any run is read."""
        files = [(full_path(self.output), ".html")]
        if self.csv:
            files.append((full_path(self.csv), ".csv"))
        for path in map(full_path, self.summary):
            if path.suffix.lower() not in (".csv", ".tex", ".md"):
                raise UserError(f"--summary cannot be called {path.name}. End its name in .csv, .tex or .md.")
            files.append((path, path.suffix.lower()))
        for path, suffix in files:
            if path.is_dir():
                raise UserError(f"{path} is a folder, not a file. Put the paths before the flags.")
            if [other for other, _ in files].count(path) > 1:
                raise UserError(f"Two of the report's files would be called {path}. Rename one.")
            check_output(path, suffix)
        if self.figures and os.path.isfile(folder := full_path(self.figures)):
            raise UserError(f"--figures names a folder, and {folder} is a file. Choose another name.")


class Report:
    """Reads and compares the runs under `paths` as it is built. `normalize` and `evaluation` are the flags' text."""

    def __init__(self, paths: Sequence[PathLike], normalize: str | None, evaluation: str):
        choices = None if normalize is None else parse_normalize(normalize), Evaluation(evaluation)
        runs, unstarted = read_runs(paths)
        self.comparison = Comparison(runs, *choices)
        self.notes = notes_on(self.comparison, unstarted)

    @property
    def text(self) -> str:
        """The result in brief, for the terminal."""
        comparison = self.comparison
        lines = [comparison.method]
        header, rows = _tables.aggregate_table(comparison)
        if rows:
            lines += [*table_lines([header, *rows]), _tables.marks_caption(comparison)]
        header, rows = _tables.later_table(comparison)
        if rows:
            lines += ["Later evaluations:", *table_lines([header, *rows[:_MOST_LATER_ROWS]])]
        if hidden := rows[_MOST_LATER_ROWS:]:
            lines.append(f"The page has {len(hidden):,} more.")
        return "\n".join([*filter(None, lines), *(f"Note: {note}" for note in self.notes)])

    def write(self, outputs: Outputs) -> Iterator[Path]:
        """Yields each file, or the folder of figures, as soon as it is written. The quick ones come first."""
        comparison = self.comparison
        if outputs.csv:
            rows = [_tables.run_row(result) for result in comparison.results]
            yield _write(outputs.csv, to_csv(_tables.table_of(rows)))
        for path in map(full_path, outputs.summary):
            if path.suffix.lower() == ".csv":
                yield _write(path, to_csv(_tables.summary_table(comparison)))
            else:
                convert = to_tex if path.suffix.lower() == ".tex" else to_markdown
                yield _write(path, convert(_tables.game_table(comparison), self.notes))
        plots = list(plots_across_games(comparison))
        if outputs.figures:
            yield self._write_figures(full_path(outputs.figures), [*plots, *plots_of_games(comparison)])
        yield _write(outputs.output, render_page(comparison, plots, self.notes))

    def _write_figures(self, folder: Path, plots: Sequence[Plot]) -> Path:
        if not plots:
            raise UserError("There is nothing to draw for --figures, since no run has been evaluated yet.")
        written = set()
        for plot in tracked(plots, "drawing figures"):
            written.add(_write(folder / f"{plot.name}.pdf", plot.render("pdf")))
            _write(folder / f"{plot.name}.csv", to_csv(plot.table))
        bands = (
            "Bars and bands are 95% stratified bootstrap intervals, except in games/, where a band goes from the "
            "lowest seed's raw score to the highest's."
        )
        lines = [self.comparison.method, bands, _tables.marks_caption(self.comparison), *self.notes]
        _write(folder / "captions.txt", "".join(f"{line}\n" for line in lines if line))
        ours = [folder / f"{name}.pdf" for name in ("improvement", "iqm_curve", "profile", *AGGREGATES)]
        ours += sorted(folder.glob("games/*.pdf"))
        if stale := [path for path in ours if path.exists() and full_path(path) not in written]:
            say(f"Note: {counted(len(stale), 'PDF')} there came from an earlier report, such as {stale[0]}.")
        return folder


def _write(path: PathLike, content: str | bytes) -> Path:
    with output_file(full_path(path)) as temporary:
        # A folder's name need not be valid text.
        temporary.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
    return full_path(path)
