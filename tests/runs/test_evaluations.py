import json
import shutil

import pytest
from helpers import cli, digests, train_tiny

from batch_rl.runs.evaluations import read_evaluations
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest
from batch_rl.storage.metrics_file import read_metrics


def kept(root):
    folder = RunFolder(root)
    return read_evaluations(folder, read_manifest(folder), read_metrics(folder))


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))


def evaluate(capsys, *arguments):
    capsys.readouterr()
    assert cli("evaluate", *arguments, "--episodes=3", "--json") == 0
    output = capsys.readouterr()
    return tuple(json.loads(output.out)["returns"]), output.err


def test_an_evaluation_is_kept_once_and_nothing_minds_it(run, tmp_path, capsys):
    evaluate(capsys, run, "--epsilon=0.5")
    returns, _ = evaluate(capsys, run / "policies/policy.4.npz", "--epsilon=0.5")
    (evaluation,), refused = kept(run)
    assert (evaluation.iteration, evaluation.epsilon, evaluation.returns, refused) == (4, 0.5, returns, [])
    files = digests(run, "evaluations/*")
    assert cli("verify", run) == cli("repair", run) == 0
    assert cli("export", run, tmp_path / "out", "--format=dqn_replay") == 0
    train_tiny(run, "Runner.num_iterations=6")
    assert digests(run, "evaluations/*") == files and kept(run) == ([evaluation], [])


def test_an_evaluation_belongs_to_the_weights_that_it_scored(run, tmp_path, capsys):
    evaluate(capsys, run, "--iteration=2")
    other = train_tiny(tmp_path / "other", "--seed=2")
    (foreign,) = shutil.copytree(run / "evaluations", other / "evaluations").iterdir()
    assert kept(other) == ([], [foreign])
    evaluations = kept(run)[0]
    shutil.copy(other / "policies/policy.2.npz", run / "policies")
    assert kept(run)[0] == []
    for folder in (run, other):
        shutil.rmtree(folder / "policies")
    assert len(evaluations) == 1 and kept(run) == (evaluations, []) and kept(other) == ([], [foreign])


def test_a_damaged_file_is_passed_over(run):
    (run / "evaluations").mkdir()
    texts = ["", "[]", "[" * 100_000, '{"iteration": 1e999}']
    for number, text in enumerate(texts):
        (run / f"evaluations/evaluation.4.{number}.json").write_text(text)
    evaluations, refused = kept(run)
    assert (evaluations, len(refused)) == ([], len(texts))


def test_a_run_that_cannot_be_written_still_evaluates(run, capsys):
    (run / "evaluations").touch()  # Permissions would not stop root.
    returns, errors = evaluate(capsys, run)
    assert len(returns) == 3 and "not kept" in errors
