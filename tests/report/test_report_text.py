"""What a report writes is legible whatever the names and scores, and gives away no path and no user."""

import base64
import itertools
import re
import shutil
import warnings

import pytest
from helpers import cli, run, write_scored

from batch_rl.report import Outputs, Report
from batch_rl.report._drawing import Picture
from batch_rl.report._figures import plots_across_games, plots_of_games
from batch_rl.report._lettering import drawable, fonts_for, tex_text

CHINESE = "专家"


def report(*roots):
    return Report(roots, "human", "last")


def drawn(plot):
    """The figure of a plot's PDF."""
    figures = []
    plot._replace(draw=lambda figure: figures.append(figure) or plot.draw(figure)).render("pdf")
    figures[0].draw_without_rendering()
    return figures[0]


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["/x/fresh/data/expert_pong", "/x/data/noisy/Pong/1"], ["expert_pong", "noisy"]),
        (["/x/Pong-medium/1", "/x/_old/run_1"], ["Pong-medium", "_old"]),
        (["/x/fresh/data", "/x/old/data"], ["fresh/data", "old/data"]),
        (["/home/alice/data", "/home/bob/data"], ["data", "data (2)"]),
    ],
)
def test_a_label_has_its_datas_whole_name(tmp_path, paths, names):
    for number, path in enumerate(paths):
        write_scored(tmp_path / str(number), [0], logger={"path": path, "checksum": number})
    assert [result.label for result in report(tmp_path).comparison.results] == [
        f"cql, data={n}" for n in names
    ]


def test_a_runs_path_is_from_the_working_directory_or_the_named_folder(tmp_path, monkeypatch):
    for seed, place in enumerate(("here/runs/a", "far/runs/b", "other/runs/b")):
        write_scored(tmp_path / place, [0], seed=seed)
    monkeypatch.chdir(tmp_path / "here")
    results = report("runs/a", "../far/runs", "../other/runs").comparison.results
    assert [result.run.name for result in results] == ["runs/a", "far/runs/b", "other/runs/b"]


@pytest.mark.slow
def test_no_file_has_a_path_or_the_users_name(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "alice")
    root = tmp_path / "alice"
    for name in ("a", "b"):
        write_scored(
            root / f"{name}/Pong/1",
            [0],
            settings={"Own.file": f"'{root}/{name}.npz'", "Own.cache": f"'{root}/cache'"},
            logger={"path": f"{root}/alice_{name}/Pong/1"},
            initial_weights=f"{root}/{name}_first/policies/policy.0.npz",
            protocol=f"not: Own.file = '{root}/w.npz'",
        )
    shutil.copytree(root / "a", root / "backup")
    (root / "waiting").mkdir()
    (root / "waiting/.job.json").write_text("{}")
    out = tmp_path / "out"
    summaries = [f"--summary={out}/table.{kind}" for kind in ("csv", "tex", "md")]
    files = f"--output={out}/page.html", f"--csv={out}/runs.csv", f"--figures={out}/figures"
    cli("report", root, "--normalize=human", *summaries, *files)
    page = (out / "page.html").read_text()
    pictures = re.findall(r'svg\+xml;base64,([^"]+)', page)
    texts = [path.read_bytes() for path in out.rglob("*.*")] + list(map(base64.b64decode, pictures))
    assert len(texts) > 20 and not any(b"alice" in text or tmp_path.name.encode() in text for text in texts)
    assert all(name in page for name in ("data=user_a", "a.npz", "a_first", "backup/Pong/1", "waiting"))


@pytest.mark.parametrize("scores", [(-21, -21), (-20.7, -20.7), (20, 20 + 1e-6), (1e5, 1e5)])
def test_ticks_stay_apart_when_scores_tie(tmp_path, scores):
    for name, score in zip(("a_rather_long_name_for_an_agent", "b"), scores, strict=True):
        write_scored(tmp_path / name, [score], agent=name)
    comparison = report(tmp_path).comparison
    for plot in (next(plots_across_games(comparison)), *plots_of_games(comparison)):
        axes = drawn(plot).axes[0]
        low, high = axes.get_xlim()
        ticks = [tick for tick in axes.get_xticklabels() if low <= tick.get_position()[0] <= high]
        assert len({tick.get_text() for tick in ticks}) == len(ticks) > 1
        assert all(
            a.get_window_extent().x1 + 3 < b.get_window_extent().x0 for a, b in itertools.pairwise(ticks)
        )
        assert not axes.xaxis.get_offset_text().get_text() + axes.yaxis.get_offset_text().get_text()


def test_a_figure_finds_a_font_or_spells_the_name():
    # Matplotlib's own STIX fonts have the first character. The second is unassigned.
    assert len(fonts_for(["\N{HIRAGANA LETTER NO}"])) == 2 and fonts_for(["é"]) == ["DejaVu Sans"]
    assert drawable("\N{HIRAGANA LETTER NO} \U0005ffff") == "\N{HIRAGANA LETTER NO} U+5FFFF"
    assert drawable(CHINESE) == (CHINESE if len(fonts_for([CHINESE])) == 2 else "ZhuanJia")


def test_names_in_other_scripts_are_drawn_without_a_warning(tmp_path):
    write_scored(tmp_path / "a", [0], agent=CHINESE)
    write_scored(tmp_path / "b", [0], agent="砖家")  # It is spelt alike.
    comparison = report(tmp_path).comparison
    assert [experiment.label for experiment in comparison.experiments] == [CHINESE, "砖家 (2)"]
    plot = next(plots_across_games(comparison))
    with warnings.catch_warnings(action="error"):
        assert CHINESE in plot.render("svg").decode() and plot.render("pdf")


def test_a_long_label_breaks_between_its_settings_and_stays_whole():
    assert Picture().lettered("cql, sticky actions on", 18) == "cql,\nsticky actions on"
    assert Picture().lettered("data=expert_pong_large", 12) == "data=expert_\npong_large"
    assert Picture().lettered(CHINESE * 2, 6) == "专家专\n家"


def test_tex_text():
    assert tex_text(f"café_{CHINESE} λ---") == r"café\_\scriptorlatin{专家}{ZhuanJia} $\lambda$-{}-{}-"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_table_compiles_whatever_the_names(tmp_path):
    names = [
        CHINESE,
        "Привет 🚀 ą",
        "".join(map(chr, range(0xA1, 0x100))),
        "".join(map(chr, range(33, 127))),
        "λ",
    ]
    for number, name in enumerate(names):
        write_scored(tmp_path / f"runs/{number}", [number], agent=name)
    next(report(tmp_path / "runs").write(Outputs(tmp_path / "page.html", summary=[tmp_path / "table.tex"])))
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    result = run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], cwd=tmp_path)
    log = (tmp_path / "paper.log").read_text(errors="replace")
    assert result.returncode == 0 and "Missing character" not in log, log
