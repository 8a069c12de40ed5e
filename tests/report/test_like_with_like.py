"""A report has one scale per game, and averages or ranks only scores that were measured alike."""

import dataclasses
import json
import shutil

import pytest
from helpers import cli, metrics, write_scored

from batch_rl import atari_environment
from batch_rl.report import Report
from batch_rl.report._tables import game_table, run_row
from batch_rl.runs.evaluations import KeptEvaluation, _history
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest
from batch_rl.storage.provenance import Platform, PlatformChange
from batch_rl.storage.records import to_fields

PONG = atari_environment("Pong")


@pytest.fixture(autouse=True)
def random_play(monkeypatch):
    """Measuring it takes seconds. Here it depends on the environment, as the real one does."""
    measured = lambda spec: (-20.0 if spec.sticky_probability else -21.0, 0.5)  # noqa: E731
    monkeypatch.setattr("batch_rl.report._scales.random_return", measured)


def report(root, normalize="data", evaluation="last"):
    return Report([root], normalize, evaluation)


def table(root, **choices):
    """The rows of the table for a paper, by their names. A bold cell ends in "!"."""
    found = game_table(report(root, **choices).comparison)
    rows = {
        name.text: [c.text + "!" * c.best for c in cells] for name, *cells in found.games + found.aggregates
    }
    return {"": found.header[1:], **rows}


def normalised(root, normalize="data"):
    return [result.normalised for result in report(root, normalize).comparison.results]


def evaluated(root, iteration, returns, epsilon=0.01, seed=0, sticky=True):
    """Writes what `batch-rl evaluate` would keep."""
    folder = RunFolder(root)
    history = _history(read_manifest(folder), metrics(root), iteration)
    kept = KeptEvaluation(iteration, "", history, epsilon, sticky, 0, seed, returns)
    folder.evaluations.mkdir(exist_ok=True)
    path = folder.evaluations / f"evaluation.{iteration}.{epsilon}{seed}{sticky}{len(returns)}.json"
    path.write_text(json.dumps(to_fields(kept)))


@pytest.mark.parametrize(("normalize", "expected"), [("data", 30 / 40), ("behaviour", 30 / 50)])
def test_equal_scores_tie_whatever_their_data(tmp_path, normalize, expected):
    for name, mean in (("expert", 20), ("medium", 0), ("random", -20)):
        logger = {"path": f"/data/{name}", "checksum": mean, "shard_returns": [mean + 10]}
        write_scored(tmp_path / name, [10], mean_return=mean, logger=logger)
    assert normalised(tmp_path, normalize) == [expected] * 3
    assert "on Pong (expert, all)" in report(tmp_path, normalize).text


def test_a_scale_is_the_mean_of_the_seeds_datasets_each_counted_once(tmp_path):
    write_scored(tmp_path / "bc/1", [0], agent="bc", mean_return=10)
    write_scored(tmp_path / "cql/1", [0], mean_return=10)
    write_scored(tmp_path / "cql/2", [0], seed=2, mean_return=30)
    plain = dataclasses.replace(PONG, sticky_probability=0.0)
    write_scored(tmp_path / "a", [0], environment=plain, mean_return=10)  # It is found first.
    assert normalised(tmp_path) == [20 / 40] * 4


def test_a_scale_holds_still_while_runs_wait_for_their_scores(tmp_path):
    write_scored(tmp_path / "1", [0], mean_return=10)
    write_scored(tmp_path / "2", [None], seed=2, mean_return=30)
    assert normalised(tmp_path) == [20 / 40, None]


def test_another_mode_is_not_on_the_games_scale(tmp_path):
    write_scored(tmp_path / "a", [0], environment=dataclasses.replace(PONG, mode=1), mean_return=5)
    assert (normalised(tmp_path), normalised(tmp_path, "human")) == ([20 / 25], [None])
    write_scored(tmp_path / "b", [0], mean_return=20)
    assert normalised(tmp_path) == [None, 20 / 40]


def test_an_unfinished_run_is_not_averaged_with_finished_ones(tmp_path):
    write_scored(tmp_path / "cql/Pong/1", [-20, 0, 20])
    write_scored(tmp_path / "cql/Pong/2", [-18], seed=2, planned=3)
    write_scored(tmp_path / "cql/Breakout/1", [7], "Breakout", planned=3)
    rows = table(tmp_path)
    assert (rows["Pong"], rows["Breakout"], rows["Mean"]) == (["20.0"], ["7.0*†"], ["2.00"])
    assert "not averaged with the others: 1 run. cql on Pong, seed 2 (1 of 3" in report(tmp_path).text
    assert table(tmp_path, evaluation="0")["Pong"] == ["-19.0 ± 1.4"]


def test_unfinished_runs_are_scored_at_one_iteration_and_not_ranked(tmp_path):
    write_scored(tmp_path / "bc", [0, 0, 1], agent="bc")
    write_scored(tmp_path / "cql/1", [0, 10, 20], planned=9)
    write_scored(tmp_path / "cql/2", [0, 12], seed=2, planned=9)
    write_scored(tmp_path / "dqn", [0, 0, 2], agent="dqn")
    rows = table(tmp_path)
    assert rows["Pong"] == ["1.0 (n=1)", "11.0 ± 1.4*", "2.0 (n=1)!"]
    assert rows["Mean"] == ["1.05", "1.55 (1.50, 1.60)*", "1.10!"]
    assert [(a.label, b.label) for a, b in report(tmp_path).comparison.improvements] == [
        ("bc", "dqn"),
        ("dqn", "bc"),
    ]
    assert table(tmp_path, evaluation="1")["Pong"] == ["0.0 (n=1)", "11.0 ± 1.4!", "0.0 (n=1)"]


def test_seeds_of_different_lengths_are_different_experiments(tmp_path):
    for seed, scores in ((1, [0]), (2, [2, 9])):
        length = {"Runner.num_iterations": str(len(scores))}
        write_scored(tmp_path / str(seed), scores, seed=seed, settings=length)
    assert table(tmp_path)[""] == ["cql, num_iterations=1", "cql, num_iterations=2"]
    assert table(tmp_path, evaluation="0")["Pong"] == ["1.0 ± 1.4"]


@pytest.mark.parametrize(
    ("paths", "experiments"),
    [
        (("/data/expert", "/data/noisy"), 2),
        (("/data/2019", "/data/2024"), 2),
        (("/disk1/data/Pong/1", "/disk2/data/Pong/2"), 1),
        (("/data1", "/data2"), 1),
    ],
)
def test_seeds_on_other_data_are_different_experiments(tmp_path, paths, experiments):
    for seed, path in enumerate(paths, 1):
        write_scored(tmp_path / str(seed), [0], seed=seed, logger={"path": path})
    assert len(table(tmp_path)[""]) == experiments


def test_aggregates_over_different_games_are_not_ranked(tmp_path):
    for agent, score in (("a", 0), ("b", 10)):
        write_scored(tmp_path / agent / "Pong", [score], agent=agent)
        write_scored(tmp_path / agent / "Breakout", [score], "Breakout", agent=agent)
    write_scored(tmp_path / "c", [20], agent="c")
    rows = table(tmp_path)
    assert rows["Pong"] == ["0.0", "10.0", "20.0!"]
    assert (rows["Group"], rows["Mean"]) == (["A", "A", "B"], ["1.00", "1.50!", "2.00"])
    assert "\nc [B] " in report(tmp_path).text


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"environment": dataclasses.replace(PONG, sticky_probability=0.0)}, "sticky actions off"),
        ({"environment": dataclasses.replace(PONG, max_episode_steps=500)}, "time limit 500"),
        ({"environment": dataclasses.replace(PONG, frame_skip=3)}, "frame skip 3"),
        ({"environment": dataclasses.replace(PONG, noop_max=9)}, "up to 9 no-ops"),
        ({"settings": {"Runner.eval_noop_max": "30"}}, "up to 30 no-ops"),
        ({"settings": {"Agent.epsilon_eval": "0.05"}}, "epsilon 0.05"),
    ],
)
def test_other_protocols_are_not_ranked(tmp_path, change, phrase):
    write_scored(tmp_path / "bc", [0], agent="bc")
    write_scored(tmp_path / "cql", [10], **change)
    rows, found = table(tmp_path), report(tmp_path)
    assert (rows["Pong"], rows["Mean"]) == (["0.0", "10.0"], ["1.00", "1.50"])
    assert not found.comparison.improvements and f"; {phrase} (cql" in found.text


def test_a_copy_counts_once_and_its_evaluations_are_shown(tmp_path):
    write_scored(tmp_path / "a/Pong/1", [None])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    evaluated(tmp_path / "b/Pong/1", 0, [4, 6])
    rows = table(tmp_path)
    assert (rows[""], rows["Pong"]) == (["cql"], ["5.0"])
    assert f"b/Pong/1 is a copy of {tmp_path.name}/a/Pong/1" in report(tmp_path).text


def test_later_evaluations_are_pooled_without_repeats(tmp_path):
    write_scored(tmp_path, [None, None])
    assert "`batch-rl evaluate RUN` adds one" in report(tmp_path).text
    evaluated(tmp_path, 0, [1])
    assert table(tmp_path)["Pong"] == ["1.0*"]
    for returns, seed in (([2], 0), ([2, 4], 0), ([9], 1)):
        evaluated(tmp_path, 1, returns, seed=seed)
    evaluated(tmp_path, 1, [21], sticky=False)
    assert table(tmp_path)["Pong"] == ["5.0"]
    assert "Scored by later evaluations: cql (epsilon 0.01, sticky actions on" in report(tmp_path).text


def test_a_later_evaluation_is_shown_and_never_replaces_the_runs_own(tmp_path):
    write_scored(tmp_path, [3])
    evaluated(tmp_path, 0, [17.25], epsilon=0.001)
    evaluated(tmp_path, 0, [19.75] * 99)
    text = report(tmp_path).text
    assert table(tmp_path)["Pong"] == ["3.0"]
    assert "17.25" in text and "19.75" in text and "Scored by later" not in text


def test_seeds_that_were_evaluated_differently_are_not_averaged(tmp_path):
    for seed, epsilon in ((1, 0.01), (2, 0.01), (3, 0.5)):
        evaluated(write_scored(tmp_path / str(seed), [None], seed=seed), 0, [seed], epsilon)
    assert table(tmp_path)["Pong"] == ["1.5 ± 0.7"]
    assert "seed 3 (needs epsilon 0.01" in report(tmp_path).text


def test_an_online_run_is_scored_by_evaluate_once_its_last_policy_has_been(tiny_run, tmp_path, capsys):
    run = shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))
    lines = [line | {"eval_return": None} for line in metrics(run)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    scores = []
    for iteration in (2, 4):
        cli("evaluate", run, f"--iteration={iteration}", "--episodes=2", "--json")
        scores.append(run_row(report(run).comparison.results[0])["score"])
    played = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert scores == [lines[-1]["train_return"], played["mean_return"]]


@pytest.mark.parametrize(
    ("version", "label"),
    [("0.2.0", "rainbow"), ("0.3.0", "c51, update_horizon=3, replay_scheme=prioritized")],
)
def test_a_stored_rainbow_run_is_labelled_by_its_config(tiny_run, tmp_path, version, label):
    manifest = read_manifest(RunFolder(tiny_run))
    platforms = (PlatformChange(0, Platform(versions={"batch_rl": version})),)
    for horizon, scheme in (("1", "'uniform'"), ("3", "'prioritized'")):
        settings = {"Agent.name": "'c51'", "Agent.update_horizon": horizon, "Agent.replay_scheme": scheme}
        changed = dataclasses.replace(manifest, agent="c51", settings=settings, platforms=platforms)
        write_manifest(RunFolder(tmp_path / horizon), changed)
    assert table(tmp_path)[""][1] == label
