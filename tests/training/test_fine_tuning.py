"""An online run that begins from a policy, or draws part of each batch from fixed data."""

import shutil

import gin
import numpy as np
import pytest
from helpers import (
    BRIEF,
    SMALL_ATARI,
    TINY,
    as_flags,
    assert_same_weights,
    cli,
    digests,
    manifest,
    metrics,
    train,
    train_offline,
    train_tiny,
)

import batch_rl
from batch_rl import DatasetWriter, UserError, open_dataset
from batch_rl.agents import dqn_loss

MIXED = "Agent.offline_share=0.25"


@pytest.fixture(scope="module")
def parent(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parents") / "CartPole-v1" / "1"
    return train_offline(folder, tiny_run, *BRIEF, "DQNNetwork.hidden_sizes=(4,)")


@pytest.fixture(scope="module")
def marked(tiny_run, tmp_path_factory):
    """CartPole data in which every reward is negative, as none of the game's are."""
    folder = tmp_path_factory.mktemp("marked")
    with DatasetWriter(folder, open_dataset(tiny_run).environment) as writer:
        writer.add_episode(observations=np.zeros((9, 4), np.float32), actions=[0] * 8, rewards=[-1.0] * 8)
    return folder


@gin.configurable
def counting_loss(inputs):
    fixed = inputs.reward < 0
    # A large loss for the fixed rows would show in the priorities, if it were taken for another row's.
    return dqn_loss(inputs) + 1e6 * fixed, {"fixed": fixed, "first_is_fixed": fixed[0]}


@pytest.mark.parametrize("kind", ["offline", "online", "file"])
def test_it_begins_from_the_policy(parent, tiny_run, tmp_path, kind):
    source = tiny_run if kind == "online" else parent
    given = next(source.glob("policies/*.1.*")) if kind == "file" else source
    idle = ("Runner.num_iterations=1", "Agent.min_replay_history=100")
    assert_same_weights(train_tiny(tmp_path, *idle, f"--init_checkpoint_dir={given}"), source)
    (recorded,) = manifest(tmp_path)["parents"]
    assert recorded["path"].startswith(str(source)) and recorded["offline"] == (kind != "online")


@pytest.mark.parametrize(
    ("share", "options"),
    [
        (0.25, ["Agent.first_update_horizon=5", "Agent.update_horizon=1", "Agent.horizon_decay_period=60"]),
        (0.5, ["Agent.replay_scheme='prioritized'", "Runner.num_envs=4"]),
        (0.75, ["Runner.compute_path='accelerator'", "Runner.num_envs=4", "OfflineData.preload='decoded'"]),
        (1, []),
    ],
)
def test_each_batch_has_its_share_and_only_the_runs_own_steps_are_logged(marked, tmp_path, share, options):
    mixing = (f"--replay_dir={marked}", f"Agent.offline_share={share}", "Agent.loss=@counting_loss")
    train_tiny(tmp_path, *mixing, "Runner.num_iterations=2", *options)
    assert {(line["fixed"], line["first_is_fixed"]) for line in metrics(tmp_path)} == {(share, 1)}
    assert min(episode.rewards.min() for episode in open_dataset(tmp_path).episodes) == 1
    with np.load(max(tmp_path.glob("checkpoints/*"))) as checkpoint:
        assert checkpoint.get("replay/highest_priority", 1) < 100


def test_it_resumes_exactly_when_its_parents_have_moved_or_gone(parent, tiny_run, marked, tmp_path, capsys):
    weights, data = (
        shutil.copytree(parent, tmp_path / "weights"),
        shutil.copytree(tiny_run, tmp_path / "data"),
    )
    options = (f"--init_checkpoint_dir={weights}", MIXED, "Agent.replay_scheme='prioritized'")
    whole = train_tiny(tmp_path / "whole", *options, f"--replay_dir={data}")
    parts = train_tiny(tmp_path / "parts", *options, f"--replay_dir={data}", "Runner.num_iterations=2")
    for wrong, message in {
        f"--init_checkpoint_dir={tiny_run} --replay_dir={data}": "This run began from",
        f"--replay_dir={marked}": "which --replay_dir does not hold",
        "--seed=1": "name the data with --replay_dir",
    }.items():
        with pytest.raises(UserError, match=message):
            train_tiny(parts, *options, *wrong.split())
    shutil.rmtree(weights)
    train_tiny(parts, *options, f"--replay_dir={data.rename(tmp_path / 'moved')}")
    expected = manifest(whole) | {"checksum": manifest(parts)["checksum"]}
    expected["parents"][1]["path"] = str(tmp_path / "moved")
    assert digests(parts) == digests(whole) and manifest(parts) == expected
    assert_same_weights(parts, whole)
    capsys.readouterr()
    assert (
        cli("inspect", parts)
        == cli("verify", parts)
        == cli("collect", parts, tmp_path / "more", "--steps=9")
        == 0
    )
    shown = capsys.readouterr().out
    assert f"Began from  {weights}" in shown and "Mixed with" in shown


def test_without_its_checkpoints_it_plays_again_from_the_same_weights(parent, tmp_path):
    before = digests(train_tiny(tmp_path, f"--init_checkpoint_dir={parent}", "Runner.num_iterations=2"))
    for path in tmp_path.glob("checkpoints/*"):
        path.unlink()
    cli("repair", tmp_path)
    assert before.items() < digests(train_tiny(tmp_path, "Runner.num_iterations=3")).items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--init_checkpoint_dir={} --game=Pong", "is of Breakout, and this run plays Pong"),
        (
            "--init_checkpoint_dir={} Environment.screen_size=22",
            r"observation_shape: \(24, 24\), not \(22, 22\)",
        ),
        ("--init_checkpoint_dir={} Agent.name=c51", r"a dqn agent.* this c51 agent's .*\[4\], not \[204\]"),
        ("--init_checkpoint_dir={} Agent.network=@DuelingNetwork", r"Dense_1/bias: unset, not \[1\]"),
        ("--init_checkpoint_dir={} NatureTorso.motion_gain=4", "motion_gain = None, and this run has 4.0"),
        ("--init_checkpoint_dir={} Agent.name=random", "Nothing learns"),
        (
            "--replay_dir={} Agent.offline_share=0.5 --game=Pong",
            "data is of Breakout, and this run plays Pong",
        ),
        ("--replay_dir={}", "Agent.offline_share=0.5"),
        ("--replay_dir={} Agent.offline_share=0.01", "less than one of a batch's 8"),
        ("--replay_dir={} Agent.offline_share=0.5 Agent.replay_scheme=rollout", "Rollouts cannot be mixed"),
    ],
)
def test_what_does_not_fit_is_refused_with_both_named(atari_run, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *SMALL_ATARI, *options.format(atari_run).split())
    assert not list(tmp_path.iterdir())


def test_weights_of_the_same_shapes_that_mean_something_else_are_refused(tiny_run, tmp_path):
    parent = train_offline(tmp_path, tiny_run, *BRIEF, "Runner.training_steps=0", config="c51.gin")
    for options, message in {
        "Agent.name=quantile QuantileNetwork.num_atoms=51": "@CategoricalNetwork, and this run has @QuantileNetwork",
        "Agent.name=c51 CategoricalNetwork.vmax=100": "vmax = 10.0, and this run has 100.0",
    }.items():
        with pytest.raises(UserError, match=message):
            train_tiny("", "--dry_run", f"--init_checkpoint_dir={parent}", *options.split())


def test_a_fine_tuned_run_is_not_the_2019_protocol(tmp_path, capsys):
    brief = ("Runner.num_iterations=1", "Runner.training_steps=1", "Runner.evaluation_steps=0")
    first = train(tmp_path / "first", *brief, "--game=Breakout", config="dqn.gin")
    assert manifest(first)["protocol"] == "the 2019 protocol"
    train("", "--dry_run", *brief, "--game=Breakout", f"--init_checkpoint_dir={first}", config="dqn.gin")
    assert (
        "This is not the 2019 protocol: it began from another run's weights, Agent.epsilon_schedule = 'constant'\n"
        in capsys.readouterr().out
    )


@pytest.mark.slow
def test_the_launcher_and_python_fine_tune_as_the_command_does(parent, tiny_run, tmp_path):
    bindings = [*TINY[1:], MIXED]
    batch_rl.train(
        tmp_path / "python",
        gin_files="configs/cartpole.gin",
        gin_bindings=bindings,
        seed=1,
        init_checkpoint_dir=parent,
        replay_dir=tiny_run,
    )
    roots = (
        f"--root={tmp_path}/runs",
        f"--init_root={parent.parents[1]}",
        f"--replay_root={tiny_run.parents[1]}",
    )
    for _ in range(2):
        assert (
            cli(
                "launch",
                *roots,
                "--online",
                "--seeds=1",
                "--gin_files=configs/cartpole.gin",
                *as_flags(bindings),
            )
            == 0
        )
    by_hand = train_tiny(
        tmp_path / "command", MIXED, f"--init_checkpoint_dir={parent}", f"--replay_dir={tiny_run}"
    )
    for other in (tmp_path / "python", tmp_path / "runs/CartPole-v1/1"):
        assert_same_weights(other, by_hand)


def test_offline_too_another_motion_gain_is_refused(atari_run, tmp_path):
    with pytest.raises(UserError, match=r"NatureTorso.motion_gain = None, and this run has 4.0"):
        train_offline(
            tmp_path, atari_run, *BRIEF, f"--init_checkpoint_dir={atari_run}", "NatureTorso.motion_gain=4"
        )


def test_an_offline_resume_knows_its_first_weights_by_their_values(parent, tiny_run, tmp_path):
    source = shutil.copy(tiny_run / "policies/policy.4.npz", tmp_path / "weights.npz")
    tune = (tmp_path / "run", tiny_run, *BRIEF, "DQNNetwork.hidden_sizes=(4,)")
    train_offline(*tune, f"--init_checkpoint_dir={source}", "Runner.num_iterations=1")
    shutil.copy(tiny_run / "policies/policy.2.npz", source)
    for other in (source, parent):
        with pytest.raises(UserError, match="This run began from the weights then in"):
            train_offline(*tune, f"--init_checkpoint_dir={other}")
    assert len(metrics(train_offline(*tune, f"--init_checkpoint_dir={tiny_run}"))) == 2
