"""The report's labels, scales, notes and files for a paper, on runs whose scores are written by hand."""

import csv
import itertools
import json
import shutil

import pytest
from helpers import cli, metrics, write_scored

from batch_rl import UserError, atari_environment
from batch_rl.envs.games import GAMES
from batch_rl.report import Outputs, Report
from batch_rl.report._charts import data_levels
from batch_rl.report._scales import published_scores
from batch_rl.storage.provenance import FirstWeights

SMALL = atari_environment("Pong", screen_size=8)


@pytest.fixture(autouse=True)
def random_play(monkeypatch):
    """Measuring it takes seconds. test_report.py does that."""
    monkeypatch.setattr("batch_rl.report._scales.random_return", lambda spec: (-20.0, 0.5))


def report(root, normalize="human", evaluation="last"):
    return Report([root], normalize, evaluation)


def sizes(root):
    return {e.label: sum(map(len, e.results.values())) for e in report(root).comparison.experiments}


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_every_game_has_a_row_of_scores():
    scores = published_scores()
    assert sorted(scores) == sorted(GAMES)
    assert scores["Pong"] == {"random": -20.7, "human": 14.6, "dqn_2019": 16.6}
    assert sum("human" not in row for row in scores.values()) == 5


def test_labels_say_what_differs(tmp_path):
    for weight in ("10.0", "4.0"):
        for seed in (1, 2):
            settings = {"cql_loss.minq_weight": weight, "Agent.gamma": "0.99"}
            write_scored(tmp_path / f"{weight}/Pong/{seed}", [0], seed=seed, settings=settings)
    write_scored(tmp_path / "bc", [0], agent="bc", settings={"Agent.gamma": "0.9"})
    assert list(sizes(tmp_path).items()) == [
        ("bc", 1),
        ("cql, minq_weight=4.0", 2),
        ("cql, minq_weight=10.0", 2),
    ]
    write_scored(tmp_path / "little", [0], agent="bc", settings={"Agent.gamma": "0.9"}, subset="1%")
    assert list(sizes(tmp_path))[:3] == [
        "bc, subset=1%",
        "bc, subset=all",
        "cql, subset=all, minq_weight=4.0",
    ]


def test_of_many_differences_a_label_has_the_most_telling(tmp_path):
    for name in ("adam", "rmsprop"):
        settings = {f"Optimizer.{key}": name for key in ("eps", "learning_rate", "name", "decay")}
        write_scored(tmp_path / name, [0], settings=settings)
    assert list(sizes(tmp_path)) == ["cql, Optimizer.name=adam", "cql, Optimizer.name=rmsprop"]


def test_only_seeds_of_one_experiment_are_averaged(tmp_path):
    write_scored(tmp_path / "a/Pong/1", [0], mean_return=9)
    write_scored(tmp_path / "a/Pong/2", [0], seed=2, mean_return=11, settings={"Runner.num_workers": "3"})
    write_scored(tmp_path / "a/Breakout/1", [0], "Breakout", logger={"shards": 50})
    assert sizes(tmp_path) == {"cql": 3}
    write_scored(tmp_path / "b/Pong/3", [0], seed=3, mean_return=2, logger={"agent": "random"})
    assert sizes(tmp_path) == {"cql, played by dqn": 3, "cql, played by random": 1}
    write_scored(tmp_path / "b/Pong/3", [0], seed=3, mean_return=2, logger={"path": "/noisy/Pong/3"})
    assert sizes(tmp_path) == {"cql, data=data": 3, "cql, data=noisy": 1}
    pong = [result.run for result in report(tmp_path).comparison.results if result.run.game == "Pong"]
    assert data_levels(pong) == {"data, all": 10, "noisy, all": 2}


@pytest.mark.parametrize(
    ("change", "labels"),
    [
        ({"settings": {"Runner.num_iterations": "9"}}, ["cql", "cql, num_iterations=9"]),
        ({"logger": {"path": "/other/expert/Pong/1"}}, ["cql, data=data", "cql, data=expert"]),
        ({"environment": SMALL}, ["cql, observation_shape=(8, 8)", "cql, observation_shape=(84, 84)"]),
        ({}, ["cql, folder=a", "cql, folder=b"]),
    ],
)
def test_two_runs_of_one_game_and_seed_are_two_experiments(tmp_path, change, labels):
    write_scored(tmp_path / "a/Pong/1", [0])
    write_scored(tmp_path / "b/Pong/1", [1], **change)
    assert list(sizes(tmp_path)) == labels


@pytest.mark.parametrize(
    ("layout", "end"), [("{kind}/{game}/1", ""), ("{game}/{kind}/seed_1", ""), ("{kind}_{game}", "_GAME")]
)
def test_data_tells_experiments_apart_before_an_idle_setting_does(tmp_path, layout, end):
    for number, (kind, game) in enumerate(itertools.product(("expert", "noisy"), ("Breakout", "Pong"))):
        place, idle = layout.format(kind=kind, game=game), {"OfflineData.preload": str(number in (0, 3))}
        write_scored(tmp_path / place, [0], game, settings=idle, logger={"path": f"/data/{place}"})
    assert sizes(tmp_path) == {f"cql, data=expert{end}": 2, f"cql, data=noisy{end}": 2}


def test_agents_on_other_data_or_of_other_lengths_say_so(tmp_path):
    write_scored(tmp_path / "cql", [0] * 4, logger={"path": "/data/expert"})
    write_scored(tmp_path / "bc", [0], agent="bc", logger={"path": "/data/noisy"})
    assert "updates: bc, data=noisy has 62,500; cql, data=expert has 250,000" in report(tmp_path).text
    assert "different numbers" not in report(tmp_path, evaluation="0").text


def test_datasets_collected_from_early_and_late_policies(tmp_path):
    for kind, seed in itertools.product(("early", "late"), (1, 2)):
        settings = {"Runner.behaviour_policy": f"'/{seed}/policies/policy.{len(kind)}.npz'"}
        write_scored(tmp_path / f"{kind}/Pong/{seed}", [0], seed=seed, settings=settings)
    assert sizes(tmp_path) == {"cql, folder=early": 2, "cql, folder=late": 2}


def test_data_that_has_moved_keeps_one_name_and_one_scale(tmp_path):
    for agent, folder in (("bc", "/old/expert"), ("cql", "/scratch/job7")):
        for seed in (1, 2):
            logger = {"path": f"{folder}/Pong/{seed}", "checksum": seed}
            write_scored(tmp_path / f"{agent}/Pong/{seed}", [0], seed=seed, agent=agent, logger=logger)
    assert sizes(tmp_path) == {"bc": 2, "cql": 2}
    assert report(tmp_path, "data").notes == []


def test_runs_from_two_policies_of_one_run_are_named_by_their_iterations(tmp_path):
    for iteration in (4, 49):
        weights = FirstWeights(
            path=f"/w/policies/policy.{iteration}.npz", checksum=str(iteration), iteration=iteration
        )
        write_scored(tmp_path / f"tuned{iteration}/Pong/1", [0], runs=[weights])
    assert list(sizes(tmp_path)) == ["cql, policy of iteration 4", "cql, policy of iteration 49"]


def test_a_repaired_run_stays_with_its_siblings(tmp_path):
    write_scored(tmp_path / "Pong/1", [0])
    write_scored(tmp_path / "Pong/2", [0], seed=2, runs=[])
    assert sizes(tmp_path) == {"cql": 2}
    for seed, runs in ((1, {}), (2, {"runs": []})):
        length = {"Runner.num_iterations": str(seed)}
        write_scored(tmp_path / f"Pong/{seed}", [0] * seed, seed=seed, settings=length, **runs)
    assert list(sizes(tmp_path)) == ["cql, num_iterations=1", "cql, num_iterations=2"]


def test_a_run_that_was_stopped_in_its_last_evaluation_is_unfinished(tmp_path):
    write_scored(tmp_path, [1, 2], settings={"Runner.evaluation_steps": "9", "Environment.mode": "1"})
    (tmp_path / "metrics.jsonl").write_text(json.dumps(metrics(tmp_path)[0]) + "\n")
    text = report(tmp_path, "data").text
    assert "(1 of 2 iterations)" in text and "may not be their data's" in text
    write_scored(tmp_path, [1, 2], settings={"Environment.mode": "None"})
    assert "may not be their data's" not in report(tmp_path, "data").text


@pytest.mark.parametrize(
    ("normalize", "expected"),
    [("human", 25.7 / 35.3), ("dqn", 25.7 / 37.3), ("Behavior", 25 / 30), ("data", 25 / 20), (None, 25 / 20)],
)
def test_each_reference(tmp_path, normalize, expected):
    write_scored(tmp_path, [-9, 5])
    assert report(tmp_path, normalize).comparison.results[0].normalised == pytest.approx(expected)


@pytest.mark.parametrize(
    ("evaluation", "score"), [("last", 2), ("best", 8), ("last:2", 5), ("0", 1), ("3", None)]
)
def test_each_evaluation(tmp_path, evaluation, score):
    write_scored(tmp_path, [1, 8, 2])
    found = report(tmp_path, evaluation=evaluation)
    picked = found.comparison.results[0].score
    assert (picked and picked.value) == score
    assert ("no such evaluation" in found.text) == (score is None)


@pytest.mark.parametrize(
    ("normalize", "game", "data", "reason"),
    [
        ("human", "Pooyan", {}, "no human score is published"),
        ("dqn", "MontezumaRevenge", {}, "the 2019 DQN score is no better than random play"),
        ("data", "Breakout", {"mean_return": -19.5}, "the data is no better than random play"),
        ("data", "Breakout", {"logger": {"agent": "imported"}}, "imported data has only clipped returns"),
        (
            "behaviour",
            "Breakout",
            {"played_game_return": 5, "several_games": True},
            "the run does not record that score of its data",
        ),
    ],
)
def test_a_game_with_no_reference_is_named_and_left_out(tmp_path, normalize, game, data, reason):
    write_scored(tmp_path / "Pong/1", [5], logger=data.get("logger", {}))
    (alone,) = report(tmp_path, normalize).comparison.experiments
    write_scored(tmp_path / f"{game}/1", [0], game, **data)
    found = report(tmp_path, normalize)
    assert (
        found.comparison.experiments[0].aggregates == alone.aggregates
        and alone.aggregates["mean"].value > 0.6
    )
    assert f"because {reason}: {game} (1 run)" in found.text


def test_what_is_not_like_for_like_is_flagged(tmp_path):
    for agent in ("bc", "cql"):
        for game in ("Breakout", "Pong"):
            for seed in (1, 2):
                write_scored(tmp_path / f"deep/er/{agent}/{game}/{seed}", [0, seed], game, seed, agent)
    assert report(tmp_path).notes == []
    root = tmp_path / "deep/er"
    shutil.rmtree(root / "bc/Breakout")
    write_scored(root / "bc/Pong/2", [0], "Pong", 2, "bc", planned=2)
    write_scored(root / "cql/Pong/2", [0, 1, 2], "Pong", 2, steps=10)
    (root / "cql/Breakout/2/manifest.json").rename(root / "cql/Breakout/2/.job.json")
    text = report(tmp_path).text
    for phrase in (
        "its last evaluation",
        "bc on Pong, seed 2 (1 of 2 iterations)",
        f"Not started: 1 run. {tmp_path.name}/deep/er/cql/Breakout/2",
        "others have 2, but bc has 1 on Pong; cql has 1 on Breakout",
        "bc lacks Breakout",
        "different iterations: cql (1 to 2)",
        "twice as much data as others: cql on Pong",
    ):
        assert phrase in text


@pytest.mark.slow
def test_the_files_for_a_paper(tmp_path, monkeypatch):
    monkeypatch.setattr("batch_rl.report.render_page", lambda *_: "")
    root, odd = tmp_path / "runs", "=a_b|$x$ 5%"
    for seed, (pong, breakout) in enumerate(
        [(-20.7, 30.5), (14.6, 30.5)], 1
    ):  # Random play's scores, and humans'.
        write_scored(root / f"a/Pong/{seed}", [-21, pong], "Pong", seed, odd)
        write_scored(root / f"a/Breakout/{seed}", [0, breakout], "Breakout", seed, odd)
        write_scored(root / f"b/Pong/{seed}", [-21, -20.7], "Pong", seed, "bc")
    write_scored(root / "b/Pooyan/1", [1234.4], "Pooyan", 1, "bc", planned=2)
    flags = [f"--summary={tmp_path}/table.{kind}" for kind in ("csv", "tex", "md")]
    cli(
        "report",
        root,
        "--normalize=human",
        *flags,
        f"--figures={tmp_path}/figs",
        f"--output={tmp_path}/page.html",
    )
    first, second = rows(tmp_path / "table.csv")
    assert first["experiment"] == f"'{odd}"
    names = ("mean", "mean_low", "mean_high", "median", "iqm", "optimality_gap", "games", "runs")
    assert [float(first[name]) for name in names] == [0.75, 0.5, 1, 0.75, 1, 0.25, 2, 4]
    assert (second["mean"], second["games_left_out"], second["unfinished_runs"]) == ("0.0", "Pooyan", "1")
    assert (tmp_path / "table.md").read_text().splitlines()[:7] == [
        r"| Game | =a_b\|\$x\$ 5% | bc |",
        "|---|---:|---:|",
        "| Breakout | 30.5 ± 0.0 | \N{EN DASH} |",
        "| Pong | **-3.0 ± 25.0** | -20.7 ± 0.0 |",
        "| Pooyan | \N{EN DASH} | 1,234 (n=1)\\*† |",
        "| Group | A | B |",
        "| Mean | 0.75 (0.50, 1.00) | 0.00 (0.00, 0.00) |",
    ]
    tex = (tmp_path / "table.tex").read_text()
    assert r"Game & =a\_b\textbar{}\$x\$ 5\% & bc \\" in tex
    assert r"Pong & \textbf{$-$3.0 $\pm$ 25.0} & $-$20.7 $\pm$ 0.0 \\" in tex
    figures = sorted((tmp_path / "figs").rglob("*.pdf"))
    assert " ".join(path.stem for path in figures) == (
        "Breakout Pong Pooyan improvement iqm iqm_curve mean median optimality_gap profile"
    )
    for path in figures:
        pdf = path.read_bytes()
        assert b"/MediaBox [ 0 0 234 " in pdf and b"/Type3" not in pdf  # 3.25 inches wide.
        assert rows(path.with_suffix(".csv"))
    assert [row["probability"] for row in rows(tmp_path / "figs/improvement.csv")] == ["0.75", "0.25"]
    assert [(row["updates"], row["score"]) for row in rows(tmp_path / "figs/games/Breakout.csv")] == [
        ("62500.0", "0.0"),
        ("125000.0", "30.5"),
    ]


def test_bad_choices_are_refused(tmp_path):
    write_scored(tmp_path / "run", [0])
    page = tmp_path / "page.html"
    for outputs, message in [
        (Outputs(page, summary=[tmp_path / "table.xlsx"]), ".csv, .tex or .md"),
        (Outputs(page, tmp_path / "a.csv", [tmp_path / "a.csv"]), "Two of"),
        (Outputs(page, figures=tmp_path / "run/metrics.jsonl"), "is a file"),
    ]:
        with pytest.raises(UserError, match=message):
            outputs.check()
    with pytest.raises(UserError, match="Did you mean human"):
        report(tmp_path, "humans")
    with pytest.raises(UserError, match="last:5"):
        report(tmp_path, evaluation="last:0")
