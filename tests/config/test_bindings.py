"""A binding applies wherever its part is called, and one that nothing reads is refused."""

import sys

import gin
import jax.numpy as jnp
import pytest
from helpers import (
    BRIEF,
    as_flags,
    assert_same_weights,
    cli,
    manifest,
    metrics,
    run,
    train_offline,
    train_tiny,
)

from batch_rl import UserError
from batch_rl.agents import cql_loss, dqn_loss
from batch_rl.agents.parts import PARTS
from batch_rl.config.load import load_config

SMALL = (*BRIEF, "QuantileNetwork.hidden_sizes=(4,)", "QuantileNetwork.num_atoms=3", "--seed=1")


@gin.configurable
def calls_cql(inputs):
    return cql_loss(inputs)


@gin.configurable
def overrules_cql(inputs):
    return cql_loss(inputs, minq_weight=1.0)


@gin.configurable
def takes_a_loss(inputs, base=None):
    return base(inputs)


@gin.configurable
def uses_a_helper(inputs):
    return dqn_loss(inputs), {"level": jnp.full(len(inputs.action), helper_level())}


@gin.configurable
def helper_level(level=1.0):
    return level


@pytest.fixture(scope="module")
def shipped(tiny_run, tmp_path_factory):
    return train_offline(
        tmp_path_factory.mktemp("cql"), tiny_run, *SMALL, "cql_loss.minq_weight=4", config="cql.gin"
    )


@pytest.mark.parametrize(
    "loss", [["Agent.loss=@calls_cql"], ["Agent.loss=@takes_a_loss", "takes_a_loss.base=@cql_loss"]]
)
def test_a_binding_reaches_a_loss_that_the_users_loss_calls(shipped, tiny_run, tmp_path, loss):
    bindings = (*SMALL, *loss, "cql_loss.minq_weight=4")
    train_offline(tmp_path, tiny_run, *bindings, "Runner.num_iterations=1", config="cql.gin")
    with pytest.raises(UserError, match=r"cql_loss.minq_weight: 4.0, not 2.0"):
        train_offline(tmp_path, tiny_run, *bindings, "cql_loss.minq_weight=2", config="cql.gin")
    assert_same_weights(train_offline(tmp_path, tiny_run, *bindings, config="cql.gin"), shipped)
    assert manifest(tmp_path)["settings"]["cql_loss.minq_weight"] == "4.0"


def test_a_binding_reaches_a_function_that_only_the_users_code_names(tiny_run, tmp_path):
    train_offline(tmp_path, tiny_run, *BRIEF, "Agent.loss=@uses_a_helper", "helper_level.level=7.0")
    assert metrics(tmp_path)[0]["level"] == 7


@pytest.mark.parametrize(
    "bindings",
    [
        ["Agent.loss=@overrules_cql", "cql_loss.minq_weight=4"],
        ["iqn_loss.kappa=2"],
        ["helper_level.level=7.0"],
        ["Agent.epsilon_train=0.5"],
        ["Optimizer.momentum=0.5"],
    ],
)
def test_a_binding_that_nothing_reads_is_refused(tiny_run, tmp_path, bindings):
    with pytest.raises(UserError, match=f"{bindings[-1].partition('=')[0]} would have no effect"):
        train_offline(tmp_path, tiny_run, *SMALL, *bindings, config="cql.gin")
    assert not any(tmp_path.iterdir())


def test_a_cap_on_priorities_needs_a_prioritised_replay():
    with pytest.raises(UserError, match=r"max_priority would have no effect: .* is not 'prioritized'"):
        cli("train", "--gin_files=configs/cartpole.gin", "--gin_bindings=Agent.max_priority=1", "--dry_run")


def test_a_file_may_hold_online_settings_but_no_unread_part(tiny_run, tmp_path, capsys):
    file = tmp_path / "mine.gin"
    file.write_text("Agent.epsilon_train = 0.5\n")
    train_offline(tmp_path / "a", tiny_run, *BRIEF, f"--gin_files={file}", "--dry_run")
    assert "Ignoring Agent.epsilon_train" in capsys.readouterr().out
    file.write_text("Agent.gamma = 0.9\ncql_loss.minq_weight = 4\n")
    with pytest.raises(UserError, match=r"mine.gin, line 2: cql_loss.minq_weight would have no effect"):
        train_offline(tmp_path / "a", tiny_run, *BRIEF, f"--gin_files={file}", "--dry_run")


def test_a_sweep_may_bind_what_only_some_of_its_agents_read(tiny_run, tmp_path, capsys):
    launch = (
        "launch",
        f"--root={tmp_path}",
        f"--replay_root={tiny_run.parents[1]}",
        "--seeds=1",
        "--dry_run",
    )
    launch += ("--gin_bindings=cql_loss.minq_weight=4",)
    sweep = "--sweep=gin_files=configs/offline/bc.gin,configs/offline/cql.gin"
    cli(*launch, sweep)
    assert "Ignoring cql_loss.minq_weight" in capsys.readouterr().out
    train_offline(tmp_path / "gin_files=bc/CartPole-v1/1", tiny_run, "--seed=1", *BRIEF, config="bc.gin")
    assert cli(*launch, sweep, *as_flags(BRIEF)) == 0  # It can be launched again once that job has begun.
    with pytest.raises(UserError, match=r"cql_loss.minq_weight would have no effect"):
        cli(*launch, "--sweep=gin_files=configs/offline/rem.gin,configs/offline/dqn.gin")


def test_a_shipped_files_binding_of_a_replaced_loss_is_not_refused(tiny_run, tmp_path):
    train_offline(tmp_path, tiny_run, *SMALL, "Agent.loss=@quantile_loss", config="cql.gin")
    assert "cql_loss.minq_weight" not in manifest(tmp_path)["settings"]


@pytest.mark.parametrize("name", PARTS)
def test_every_shipped_part_can_be_an_argument(name):
    with load_config(
        ["configs/dqn.gin"], ["Agent.loss=@takes_a_loss", f"takes_a_loss.base=@{name}"]
    ).activated():
        assert gin.get_bindings("takes_a_loss")["base"].__name__ == name


@pytest.mark.parametrize("part", ["Agent.loss=@pqn_loss", "Agent.network=@PQNNetwork"])
def test_naming_a_part_of_pqn_keeps_it_pqn(part):
    pqn = ["Environment.game_name='Pong'", "Agent.name='pqn'", "Runner.num_envs=8"]
    config = load_config([], [*pqn, part])
    assert config.agent.uses_rollouts and config.bindings == load_config([], pqn).bindings


@pytest.mark.parametrize("name", ["expert", "rainbow", "c51"])
def test_a_config_names_its_own_agent(name):
    assert load_config([f"configs/{name}.gin"]).agent.name == name


@pytest.mark.parametrize("name", ["cql_1pct", "cql_10pct"])
def test_cql_has_its_published_length(name):
    assert load_config([f"configs/offline/{name}.gin"], offline=True).runner.num_iterations == 1000


def test_a_resume_may_repeat_a_binding_that_has_no_effect(tmp_path):
    train_tiny(tmp_path, "Runner.num_iterations=1")
    assert len(metrics(train_tiny(tmp_path, "Runner.num_iterations=2", "iqn_loss.kappa=2"))) == 2


NEW_METHOD = """
from batch_rl.agents.losses import dqn_loss
from batch_rl.agents.parts import Share, bindable

@bindable
def scaled_loss(inputs, scale: Share = 0.5):
    return scale * dqn_loss(inputs)
"""
TRY_IT = """
import sys
import batch_rl.agents.methods
batch_rl.agents.methods.__path__.append(sys.argv[1])
from batch_rl.config.load import load_config
print(load_config(["configs/dqn.gin"], ["Agent.loss = @scaled_loss"]).text)
load_config(["configs/dqn.gin"], ["scaled_loss.scale = 2"])
"""


@pytest.mark.slow
def test_a_module_among_the_methods_needs_no_listing(tmp_path):
    (tmp_path / "scaled.py").write_text(NEW_METHOD)
    result = run([sys.executable, "-c", TRY_IT, tmp_path])
    assert "scaled_loss.scale = 0.5" in result.stdout and "must be between 0 and 1" in result.stderr
