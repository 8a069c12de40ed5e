"""A run says what made it, and never goes on as another experiment."""

import dataclasses
import json
import shutil
import sys

import pytest
from helpers import BRIEF, TINY, cli, digests, manifest, run, train_command, train_offline, train_tiny

from batch_rl import UserError
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest

LOSS = """
import gin, importlib
from batch_rl.agents import dqn_loss
SCALE = importlib.import_module("helper").SCALE

@gin.configurable
def my_loss(inputs, weight={weight}):
    return SCALE * weight * dqn_loss(inputs)
"""


@pytest.mark.slow
def test_a_changed_default_is_refused_and_changed_source_is_recorded(tmp_path, capsys):
    def resume(iterations, weight, scale, *more):
        (tmp_path / "mine.py").write_text(LOSS.format(weight=weight))
        (tmp_path / "helper.py").write_text(f"SCALE = {scale}")
        bindings = ("import mine", "Agent.loss=@my_loss", f"Runner.num_iterations={iterations}", *more)
        command = train_command(tmp_path / "run", *TINY, *bindings, config="cartpole.gin")
        return run([sys.executable, "-B", *command[1:]], cwd=tmp_path)

    assert resume(2, 1.0, 1).returncode == 0
    refusal = resume(3, 2.0, 1)
    assert refusal.returncode == 1 and "my_loss.weight: 1.0, not 2.0" in refusal.stderr
    assert "bind my_loss.weight = 1.0" in refusal.stderr
    assert "The source of mine, helper has changed" in resume(3, 2.0, 3, "my_loss.weight=1.0").stdout.replace(
        "helper, mine", "mine, helper"
    )
    cli("inspect", tmp_path / "run", "--json")
    first, second = json.loads(capsys.readouterr().out)["runs"][0]["made_by"]
    assert [(stretch["first"], stretch["last"]) for stretch in (first, second)] == [(0, 1), (2, 2)]
    assert {"jax", "device", "compute_path"} < first["platform"].keys()
    assert {k for k, v in second["platform"].items() if first["platform"][k] != v} == {
        "code:mine",
        "code:helper",
    }


def test_inspect_shows_where_an_offline_runs_platform_changed(tiny_run, tmp_path, monkeypatch, capsys):
    train_offline(tmp_path, tiny_run, *BRIEF)
    monkeypatch.setattr("batch_rl.runs.platform.cpu_name", lambda: "Another CPU")
    train_offline(tmp_path, tiny_run, *BRIEF, "Runner.num_iterations=3")
    assert "not Another CPU" in capsys.readouterr().out
    cli("inspect", tmp_path)
    output = capsys.readouterr().out
    assert (
        "Made by     iterations 0-1: " in output
        and "Changed     iteration 2: cpu Another CPU (was " in output
    )


def test_a_behaviour_policy_is_known_by_its_weights(tiny_run, tmp_path):
    source, options = shutil.copytree(tiny_run, tmp_path / "source"), ("--shard_steps=30",)
    cli("collect", source, tmp_path / "whole", *options, "--steps=60")
    cli("collect", source, tmp_path / "parts", *options, "--steps=30")
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="begun with another policy"):
        cli("collect", moved, tmp_path / "parts", *options, "--steps=60", "--iteration=2")
    cli("collect", moved, tmp_path / "parts", *options, "--steps=60")
    assert digests(tmp_path / "parts") == digests(tmp_path / "whole")
    (player,) = manifest(tmp_path / "parts")["parents"]
    assert player["role"] == "player" and [player] == manifest(tmp_path / "whole")["parents"]


def test_a_dry_run_checks_the_behaviour_policy(tiny_run, tmp_path):
    with pytest.raises(UserError, match="nowhere"):
        train_tiny("", "--dry_run", f"Runner.behaviour_policy='{tmp_path}/nowhere'")
    with pytest.raises(UserError, match="whose network differs"):
        train_tiny("", "--dry_run", f"Runner.behaviour_policy='{tiny_run}'", "DQNNetwork.hidden_sizes=(5,)")


@pytest.mark.slow
def test_bcq_has_the_papers_target_period_and_older_runs_keep_theirs(tiny_run, tmp_path, capsys):
    def period(folder, *more):
        brief = [binding for binding in BRIEF if "target_update_period" not in binding]
        train_offline(folder, tiny_run, *brief, *more, config="bcq.gin")
        return manifest(folder)["settings"]["Agent.target_update_period"]

    assert period(tmp_path / "new") == str(4 * 8000)
    period(tmp_path / "old", "Agent.target_update_period=8000")
    old = RunFolder(tmp_path / "old")  # Version 0.1 recorded no platform of an offline run.
    write_manifest(old, dataclasses.replace(read_manifest(old), platforms=()))
    assert period(tmp_path / "old", "Runner.num_iterations=3") == "8000"
    assert "began with Agent.target_update_period = 8000, and keeps it" in capsys.readouterr().out
