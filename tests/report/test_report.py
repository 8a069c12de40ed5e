import csv
import os
import re
import shutil

import pytest
from helpers import BRIEF, cli, metrics, run, toy_episode, train_offline, write_toy

from batch_rl import open_dataset
from batch_rl.report import Report
from batch_rl.report._charts import draw_dataset
from batch_rl.report._drawing import Picture

pytestmark = pytest.mark.slow
HOSTILE = "=<script>document.title='run'</script> $x^$"


def test_action_shares_leave_out_padding(tmp_path):
    write_toy(tmp_path, [toy_episode(0, 4)])
    (result,) = Report([tmp_path], None, "last").comparison.results
    draw_dataset(picture := Picture(), [result.run])
    assert [bar.get_width() for bar in picture.axes[4].patches] == [2 / 4, 1 / 4, 1 / 4, 0, 0]


@pytest.fixture(scope="module")
def report(tmp_path_factory, atari_run, skilled_run):
    root = tmp_path_factory.mktemp("report")
    options = *BRIEF, "Runner.evaluation_steps=50", "--subset=last:50%", "--seed=1"
    train_offline(root / "bc/CartPole-v1/1", skilled_run, *options, config="bc.gin")
    write_toy(root / "own", [toy_episode(0, 5)], name=HOSTILE, agent=HOSTILE)
    cli("report", root, atari_run, skilled_run, f"--output={root}/report.html", f"--csv={root}/report.csv")
    return root


def test_the_table_has_a_row_per_run(report, skilled_run):
    with (report / "report.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(r["agent"], r["subset"], r["seed"]) for r in rows] == [
        ("bc", "last:50%", "1"),
        (f"'{HOSTILE}", "", ""),
        ("dqn", "", "1"),
        ("dqn", "", "1"),
    ]
    score, data = (
        metrics(report / "bc/CartPole-v1/1")[-1]["eval_return"],
        open_dataset(skilled_run).subset("last:50%").returns.mean(),
    )
    random = float(rows[0]["random_return"])
    assert 19 < random < 26
    assert float(rows[0]["normalised_return"]) == pytest.approx((score - random) / (data - random))


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = (report / "report.html").read_text()
    assert all(target.startswith(("data:", "#")) for target in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "online dqn" in page and "its last evaluation" in page and "95% interval" in page


def test_a_real_browser_draws_every_picture(report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    drawn = "[...document.images].filter(image => image.naturalWidth).length"
    probe = f"<script>onload = () => document.title += ' drew ' + {drawn}</script>"
    page = (report / "report.html").read_text()
    (tmp_path / "page.html").write_text(page + probe)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path}/profile",
    ]
    result = run(
        [
            browser,
            *flags,
            *["--no-sandbox"] * (os.geteuid() == 0),
            "--dump-dom",
            (tmp_path / "page.html").as_uri(),
        ]
    )
    pictures = page.count("<img")  # There are more if another test has evaluated one of the shared runs.
    assert pictures >= 17 and f"<title>batch_rl report drew {pictures}</title>" in result.stdout
