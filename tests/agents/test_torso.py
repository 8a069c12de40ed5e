"""`Agent.torso` replaces the torso under any built-in head."""

import json
import re

import flax.linen as nn
import gin
import pytest
from helpers import (
    BRIEF,
    SMALL_ATARI,
    assert_same_weights,
    cli,
    digests,
    last_weights,
    manifest,
    slow,
    train,
    train_offline,
)
from torsos import STRIDED

from batch_rl import UserError
from batch_rl.agents import NatureTorso
from batch_rl.config._presets import PRESETS


@gin.configurable
class Normalised(nn.Module):
    @nn.compact
    def __call__(self, states):
        return nn.LayerNorm()(NatureTorso()(states))


@gin.configurable
class Unfinished(nn.Module):
    width: int


@gin.configurable
class Whole(nn.Module):
    num_actions: int


UNFUSED = "cannot take the CPU kernels' fused step"


@pytest.mark.parametrize(
    "agent", ["dqn", *(slow(name) for name in PRESETS if name not in ("dqn", "pqn", "rainbow", "random"))]
)
def test_every_built_in_agent_learns_on_it(atari_run, tmp_path, agent):
    train_offline(tmp_path, atari_run, *BRIEF, *STRIDED, config=f"{agent}.gin")
    weights = last_weights(tmp_path)
    layers = {name.removeprefix("weights/params/") for name in weights}
    assert layers == {"Strided_0/Conv_0/kernel", "Strided_0/Conv_0/bias", "Dense_0/kernel", "Dense_0/bias"}
    assert weights["weights/params/Dense_0/kernel"].shape[0] == 2 * 2 * 3
    assert weights["weights/params/Strided_0/Conv_0/bias"].all()  # It starts at zero.


@pytest.mark.slow
def test_it_goes_through_resume_evaluate_collect_and_bench(tmp_path, capsys):
    options = (*SMALL_ATARI, *STRIDED, "Runner.num_iterations=2", "Runner.training_steps=100")
    whole = train(tmp_path / "whole", *options)
    assert (UNFUSED in (output := capsys.readouterr().out)) == ("Compute path: sparse" in output)
    train(tmp_path / "parts", *options, "Runner.num_iterations=1")
    with pytest.raises(UserError, match=r"Strided\.channels: 3, not 4"):
        train(tmp_path / "parts", *options, "Strided.channels=4")
    with pytest.raises(UserError, match=r"Agent\.torso: @Strided, not unset"):
        train(tmp_path / "parts", *SMALL_ATARI)
    assert digests(train(tmp_path / "parts", *options)) == digests(whole)
    assert_same_weights(tmp_path / "parts", whole)
    capsys.readouterr()
    cli("evaluate", whole, "--episodes=1", "--json")
    assert json.loads(capsys.readouterr().out)["lengths"] == [70]
    cli("collect", whole, tmp_path / "data", "--steps=10")
    assert_same_weights(tmp_path / "data", whole)
    cli("bench", f"--gin_files={whole}/config.gin", "--seconds=1", f"--json={tmp_path}/bench.json")
    assert json.loads((tmp_path / "bench.json").read_text())["projection"]["one_run"]["disk"][0] < 200_000


def test_naming_the_default_torso_changes_nothing(atari_run, tmp_path, capsys):
    train(tmp_path, *SMALL_ATARI, "Agent.torso=@NatureTorso")
    assert digests(tmp_path) == digests(atari_run) and UNFUSED not in capsys.readouterr().out
    assert "Agent.torso" not in manifest(atari_run)["settings"]


def test_a_torso_around_the_nature_torso_keeps_the_fused_step(capsys):
    train("", *SMALL_ATARI, "Agent.torso=@Normalised", "--dry_run")
    assert UNFUSED not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["Agent.torso=@Unfinished"], "fields all have defaults or gin bindings"),
        (["Agent.torso=@DQNNetwork"], "Agent.torso must be a Flax module"),
        (["Agent.torso=@Strided", "Agent.network=@Whole"], "Agent.network has no field called torso"),
        (["Agent.torso=Strided"], "a reference such as"),
        (["Agent.torso=@Strdied"], "gin does not know @Strdied"),
    ],
)
def test_mistakes_name_the_fix(tmp_path, bindings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        train(tmp_path, *SMALL_ATARI, *bindings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "binding", "idle"),
    [
        ("random", "Runner.seed=0", "Agent.torso"),
        ("dqn", "DQNNetwork.hidden_sizes=(9,)", "DQNNetwork.hidden_sizes"),
    ],
)
def test_a_setting_that_it_leaves_idle_is_refused(config, binding, idle):
    with pytest.raises(UserError, match=f"{idle} would have no effect"):
        train("", "--dry_run", "Agent.torso=@Strided", binding, config=f"{config}.gin")
