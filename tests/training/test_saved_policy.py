import json
import shutil

import numpy as np
import pytest
from helpers import cli, digests, manifest, metrics, train_offline, train_tiny

from batch_rl import UserError, open_dataset
from batch_rl.runs import policies


@pytest.mark.slow
def test_evaluate_needs_only_the_policy_file(skilled_run, tmp_path, capsys):
    def evaluate(*arguments):
        capsys.readouterr()
        cli("evaluate", *arguments, "--episodes=11", "--json")
        return json.loads(capsys.readouterr().out)

    alone = evaluate(shutil.copy(skilled_run / "policies/policy.5.npz", tmp_path))
    assert alone["returns"] == evaluate(skilled_run)["returns"] == alone["lengths"]
    assert (
        len(alone["returns"]) == 11
        and alone["mean_return"] > 80 > evaluate(skilled_run, "--epsilon=1")["mean_return"]
    )
    assert evaluate(skilled_run, "--seed=1")["returns"] != alone["returns"]
    run = shutil.copytree(skilled_run, tmp_path / "run")
    shutil.copy(run / "policies/policy.5.npz", run / "policies/policy.6.npz")  # As after a kill in a commit.
    with pytest.raises(UserError, match="policies of iterations 0, 4, 5, not 3"):
        cli("evaluate", run, "--iteration=3")


def test_collect_is_an_ordinary_resumable_run(atari_run, tmp_path):
    options = ("--iteration=1", "--epsilon=0.4", "--seed=7", "--shard_steps=100")
    cli("collect", atari_run, tmp_path / "whole", *options, "--steps=200")
    cli("collect", atari_run, tmp_path / "parts", *options, "--steps=100")
    cli("collect", atari_run, tmp_path / "parts", *options, "--steps=200")
    assert digests(tmp_path / "parts") == digests(tmp_path / "whole")
    data = open_dataset(tmp_path / "whole")
    assert data.num_steps >= 200 and data.environment == open_dataset(atari_run).environment
    assert np.unique(data.episodes[0].action_probabilities) == pytest.approx([0.1, 0.7])
    with (
        np.load(atari_run / "policies/policy.1.npz") as source,
        np.load(tmp_path / "whole/policies/policy.1.npz") as copy,
    ):
        np.testing.assert_array_equal(
            source["weights/params/Dense_0/kernel"], copy["weights/params/Dense_0/kernel"]
        )


@pytest.mark.parametrize("naming", ["Runner.behaviour_policy='{}'", "--init_checkpoint_dir={}"])
def test_a_run_resumes_after_its_parent_has_trained_on_and_replaced_the_checkpoint(
    tiny_run, tmp_path, naming
):
    parent = shutil.copytree(tiny_run, tmp_path / "parent")
    (parent / "policies/policy.4.npz").unlink()  # As in a run that was stopped, only the checkpoint has them.
    train_tiny(tmp_path / "child", naming.format(parent), "Runner.num_iterations=1")
    train_tiny(parent, "Runner.num_iterations=7", "Runner.policy_period=10")
    (parent / "policies/policy.4.npz").unlink(missing_ok=True)
    for other in (parent / "policies/policy.6.npz", shutil.copytree(parent, tmp_path / "other")):
        with pytest.raises(UserError, match=r"begun with another policy|began from the weights then in"):
            train_tiny(tmp_path / "child", naming.format(other), "Runner.num_iterations=2")
    assert len(metrics(train_tiny(tmp_path / "child", naming.format(parent), "Runner.num_iterations=2"))) == 2


def test_collect_reads_the_policy_once(tiny_run, tmp_path, monkeypatch):
    read, load = [], policies.load
    monkeypatch.setattr(policies, "load", lambda path, kind: read.append(path) or load(path, kind))
    cli("collect", tiny_run, tmp_path / "data", "--steps=1")
    assert [path.name for path in read if path.is_relative_to(tiny_run)] == ["policy.4.npz"]


def test_collect_from_an_offline_policy(cartpole_run, tmp_path):
    options = ("Runner.num_iterations=1", "Runner.training_steps=4", "Runner.evaluation_steps=0")
    cli(
        "collect",
        train_offline(tmp_path / "bc", cartpole_run, *options, config="bc.gin"),
        tmp_path / "data",
        "--steps=30",
    )
    assert manifest(tmp_path / "data")["agent"] == "bc"
    assert cli("verify", tmp_path / "data") == 0


def test_no_op_starts_are_refused_where_they_would_do_nothing(tiny_run):
    with pytest.raises(UserError, match="only to Atari games, and CartPole-v1"):
        cli("evaluate", tiny_run, "--noop_max=5")
    with pytest.raises(UserError, match="only to Atari games, and CartPole-v1"):
        train_tiny("", "--dry_run", "Runner.eval_noop_max=5")
