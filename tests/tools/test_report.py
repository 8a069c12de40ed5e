import csv
import dataclasses
import os
import re
import shutil

import pytest
from helpers import cli, metrics, run, toy_episode, train_offline, write_toy

from batch_rl import open_dataset
from batch_rl.dataset.layout import RunFolder
from batch_rl.tools.report._page import _experiments
from batch_rl.tools.report._runs import data_levels, read_run
from batch_rl.tools.report._statistics import interquartile_mean

pytestmark = pytest.mark.slow
HOSTILE = "=<script>document.title='run'</script> $x^$"


def test_interquartile_mean_by_hand():
    assert interquartile_mean([[0], [1], [3], [100]]) == (2, None)
    # Seeds are resampled within each game, so games that differ from each other alone give no spread.
    assert interquartile_mean([[1, 1], [5, 5]]) == (3, (3, 3))
    assert interquartile_mean([[0, 1]]) == (0.5, (0, 1))


def test_action_shares_leave_out_padding(tmp_path):
    assert read_run(RunFolder(write_toy(tmp_path, [toy_episode(0, 4)]))).action_counts.tolist() == [
        2,
        1,
        1,
        0,
        0,
    ]


@pytest.fixture(scope="module")
def report(tmp_path_factory, atari_run, skilled_run):
    root = tmp_path_factory.mktemp("report")
    options = (
        "Runner.num_iterations=2",
        "Runner.training_steps=400",
        "Runner.evaluation_steps=50",
        "--subset=last:50%",
    )
    for seed in (1, 2):
        train_offline(
            root / f"bc/CartPole-v1/{seed}", skilled_run, *options, f"--seed={seed}", config="bc.gin"
        )
    write_toy(root / "own", [toy_episode(0, 5)], name=HOSTILE, agent=HOSTILE)
    cli("report", root, atari_run, skilled_run, f"--output={root}/report.html", f"--csv={root}/report.csv")
    return root


def test_the_table_has_a_row_per_run(report, skilled_run):
    with (report / "report.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(r["agent"], r["subset"], r["seed"]) for r in rows] == [
        ("bc", "last:50%", "1"),
        ("bc", "last:50%", "2"),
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


def altered(run, **changes):
    return dataclasses.replace(run, manifest=dataclasses.replace(run.manifest, **changes))


def on_data_of(run, agent, mean_return):
    runs = [{**entry, "agent": agent} for entry in run.source["runs"]]
    return altered(run, source={**run.source, "runs": runs, "mean_return": mean_return})


def test_only_seeds_of_one_experiment_are_pooled(report, atari_run):
    first, second = (read_run(RunFolder(report / f"bc/CartPole-v1/{seed}")) for seed in (1, 2))
    runs = [on_data_of(first, "dqn", 90), on_data_of(second, "dqn", 110), on_data_of(first, "random", 20)]
    sizes = {label: len(group) for label, group in _experiments(runs).items()}
    assert sizes == {"bc on last:50% data": 2, "bc on last:50% data (played by random)": 1}
    assert data_levels(runs) == {"last:50%, played by dqn": 100, "last:50%, played by random": 20}
    online = read_run(RunFolder(atari_run))
    slower = altered(online, environment=dataclasses.replace(online.manifest.environment, frame_skip=2))
    assert list(_experiments([online, slower])) == ["dqn", "dqn (frame_skip 2)"]


def test_scores_are_not_scaled_by_clipped_returns(report):
    run = on_data_of(read_run(RunFolder(report / "bc/CartPole-v1/1")), "imported", 100)
    clipped = altered(run, environment=dataclasses.replace(run.manifest.environment, clip_rewards=True))
    assert run.normalised_return is not None and clipped.normalised_return is None
    assert list(data_levels([clipped])) == ["last:50%, clipped rewards"]


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = (report / "report.html").read_text()
    assert all(target.startswith(("data:", "#")) for target in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "bc on last:50% data" in page and "95% interval" in page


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
    assert page.count("<img") == 14
    assert "<title>batch_rl report drew 14</title>" in result.stdout
