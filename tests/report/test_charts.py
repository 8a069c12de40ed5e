"""The page's charts and the figures for a paper draw the same curves."""

import json

from helpers import metrics, write_scored

from batch_rl.report import Report
from batch_rl.report._charts import draw_learning
from batch_rl.report._drawing import Picture
from batch_rl.report._figures import plots_of_games
from batch_rl.report._page import render_page


def compared(root, evaluation="last"):
    return Report([root], "human", evaluation).comparison


def panels(comparison):
    picture = Picture()
    draw_learning(picture, {e: e.results["Pong"] for e in comparison.experiments}, brief=False)
    return picture.axes


def curves(axes):
    return [list(line.get_ydata()) for line in axes.lines if line.get_linestyle() == "-"]


def test_the_page_draws_the_figures_mean_and_the_runs_that_it_leaves_out(tmp_path):
    write_scored(tmp_path / "1", [0, 2, 4])
    write_scored(tmp_path / "2", [2, 4, 6], seed=2)
    write_scored(tmp_path / "3", [7], seed=3, planned=3)
    for evaluation, others, mean in (("last", [[7]], [1, 3, 5]), ("0", [[0, 2, 4], [2, 4, 6]], [3])):
        comparison, figure = compared(tmp_path, evaluation), Picture()
        next(plots_of_games(comparison)).draw(figure)
        assert curves(figure.axes[0]) == [mean]
        assert curves(panels(comparison)[0]) == [*others, mean]


def test_a_users_own_metric_is_no_share_of_the_time(tmp_path):
    write_scored(tmp_path, [0, 1])
    timing = {"seconds": 2.0, "share_learning": 1.0}
    lines = [
        line | timing | {"share_clipped": own}
        for line, own in zip(metrics(tmp_path), (0.5, None), strict=True)
    ]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    *_, own, time = panels(compared(tmp_path))
    assert curves(own) == [[0.5]] and [bar.get_width() for bar in time.patches] == [1]


def test_a_page_of_many_games_says_that_it_is_brief_and_marks_the_best(tmp_path, monkeypatch):
    monkeypatch.setattr("batch_rl.report._page._MOST_GAMES_IN_FULL", 0)
    for agent, score in (("<i>", 1234), ("bc", 0)):
        write_scored(tmp_path / str(score), [score], agent=agent)
    page = render_page(compared(tmp_path), [], ["a\nb <u>"])
    assert "A report on fewer games" in page and "<td><b>1,234</b></td><td>0</td>" in page
    assert "<th>&lt;i&gt;</th>" in page and "<i>" not in page and r"<li>a\nb &lt;u&gt;" in page


def test_a_line_of_metrics_with_no_steps_is_passed_over(tmp_path):
    write_scored(tmp_path, [3, 5])
    first, _ = (tmp_path / "metrics.jsonl").read_text().splitlines()
    (tmp_path / "metrics.jsonl").write_text(first + '\n{"iteration": 1, "eval_return": 5}\n')
    assert compared(tmp_path).results[0].value == 3
