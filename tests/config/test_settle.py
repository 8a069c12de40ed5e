"""The defaults that depend on the game, the data or the run's parents."""

import dataclasses
import json

import numpy as np
import pytest
from helpers import BRIEF, SMALL_ATARI, cli, last_weights, manifest, metrics, train, train_offline, train_tiny

from batch_rl import DatasetWriter, UserError, atari_environment, custom_environment, open_dataset
from batch_rl.agents.compute import Compute
from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config
from batch_rl.config.settle import settle, with_values
from batch_rl.config.unread import check_reads
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.provenance import UNKNOWN_PLATFORM

NOT_STICKY = (*SMALL_ATARI, "--nosticky_actions", "Runner.num_iterations=1", "Runner.training_steps=1")
GREEDY = ("Agent.epsilon_eval=0", "Runner.evaluation_steps=1", "Runner.num_eval_envs=2")


def write(folder, frames, truncated=False):
    """An episode for each of two actions, in which every step pays 1."""
    spec = custom_environment("mine", frames.shape[1:], 2, observation_dtype=frames.dtype.name)
    steps = len(frames) - 1
    with DatasetWriter(folder, spec) as writer:
        for action in (0, 1):
            writer.add_episode(frames, [action] * steps, [1] * steps, truncated=truncated)
    return folder


@pytest.mark.parametrize(("bindings", "value"), [((), 2), (("Agent.bootstrap_on_timeout=False",), 4 / 3)])
def test_time_outs_outside_atari_bootstrap(tmp_path, bindings, value):
    """Every step pays 1, so Q = 1 + Q / 2. If one step in two ends the return, Q = 1 + Q / 4."""
    data = write(tmp_path / "data", np.ones((3, 1), np.float32), truncated=True)
    learning = ("Agent.gamma=0.5", "Optimizer.learning_rate=0.01", "DQNNetwork.hidden_sizes=(4,)")
    length = ("Runner.training_steps=1600", "Agent.batch_size=32", "dqn_loss.loss_type='mse'")
    train_offline(tmp_path / "run", data, *BRIEF, *learning, *length, *bindings)
    assert metrics(tmp_path / "run")[-1]["mean_value"] == pytest.approx(value, abs=0.1)


def test_in_atari_they_end_the_return_as_in_2019(atari_run):
    assert manifest(atari_run)["settings"]["Agent.bootstrap_on_timeout"] == "False"


@pytest.mark.parametrize("shape", [(1, 84, 84), (24, 24, 1), (4, 24, 24), (42, 32, 3)])
def test_images_with_channels_get_convolutions(shape):
    spec = custom_environment("mine", shape, 2)
    config = settle(load_config(["configs/offline/dqn.gin"], offline=True), spec, None)
    weights = Policy(config.agent, spec, Compute("xla")).weight_shapes()
    assert weights["params"]["NatureTorso_0"]["Conv_0"]["kernel"].shape == (8, 8, min(shape), 32)


def test_a_run_that_was_given_convolutions_resumes_with_them(tmp_path):
    data = write(tmp_path / "data", np.zeros((3, 4, 24, 24), np.uint8))
    train_offline(tmp_path / "run", data, *BRIEF, "Runner.num_iterations=1", "Runner.training_steps=4")
    assert len(metrics(train_offline(tmp_path / "run", data, *BRIEF, "Runner.training_steps=4"))) == 2
    assert any("Conv" in name for name in last_weights(tmp_path / "run"))


def test_images_of_an_unknown_scale_are_refused_unless_a_torso_is_bound(tmp_path):
    data = write(tmp_path / "data", np.zeros((3, 1, 20, 20), np.float32))
    with pytest.raises(UserError, match=r"shape \(1, 20, 20\) look like images, but are float32"):
        train_offline(tmp_path / "run", data, *BRIEF)
    train_offline(tmp_path / "run", data, *BRIEF, "Agent.torso=None")
    assert not any("Conv" in name for name in last_weights(tmp_path / "run"))


def evaluate(capsys, *arguments):
    capsys.readouterr()
    cli("evaluate", *arguments, "--episodes=2", "--json")
    return json.loads(capsys.readouterr().out)


def test_evaluation_without_sticky_actions_has_no_op_starts_and_the_data_has_none(
    tmp_path, capsys, monkeypatch
):
    from batch_rl.play.evaluation import Evaluation

    played, play = [], Evaluation.play
    monkeypatch.setattr(
        Evaluation, "play", lambda self, *given: played.append(self.spec) or play(self, *given)
    )
    data = train(tmp_path / "data", *NOT_STICKY, *GREEDY)
    train_offline(tmp_path / "offline", data, *BRIEF, "Runner.num_iterations=1", *GREEDY)
    assert (
        evaluate(capsys, data)["noop_max"] == 30 and evaluate(capsys, data, "--noop_max=0")["noop_max"] == 0
    )
    evaluate(capsys, data, "--sticky_actions")
    assert [spec.noop_max for spec in played] == [30, 30, 30, 0, 0]
    assert open_dataset(data).environment.noop_max == 0


def test_a_sticky_runs_policy_gets_them_when_it_plays_without(atari_run, capsys):
    assert evaluate(capsys, atari_run)["noop_max"] == 0
    assert evaluate(capsys, atari_run, "--nosticky_actions")["noop_max"] == 30


def test_the_user_can_say_otherwise(tmp_path, capsys):
    run = train(tmp_path, *NOT_STICKY, "Runner.eval_noop_max=0")
    assert manifest(run)["settings"]["Runner.eval_noop_max"] == "0" and evaluate(capsys, run)["noop_max"] == 0


@pytest.mark.parametrize(("line", "noops"), [("Agent.gamma = 0.99", 30), ("JaxDQNAgent.gamma = 0.99", 0)])
def test_so_does_an_old_gin_file(tmp_path, line, noops):
    (tmp_path / "mine.gin").write_text(line)
    config = load_config(["configs/dqn_adam.gin", f"{tmp_path}/mine.gin"])
    pong = atari_environment("Pong", sticky_actions=False)
    assert settle(config, pong, None).runner.eval_noop_max == noops


@pytest.mark.parametrize(
    ("bindings", "first"),
    [((), 0.3), (("Agent.epsilon_schedule='linear'",), 1.0), (("Agent.epsilon_decay_period=60",), 1.0)],
)
def test_a_run_that_begins_from_a_policy_lets_it_play(tiny_run, tmp_path, bindings, first):
    options = ("--seed=1", "Runner.training_steps=40", "Runner.evaluation_steps=0", "Agent.epsilon_train=0.3")
    given = (*options, "DQNNetwork.hidden_sizes=(4,)", *bindings)
    train(
        tmp_path,
        *given,
        "Runner.num_iterations=1",
        f"--init_checkpoint_dir={tiny_run}",
        config="cartpole.gin",
    )
    train(tmp_path, *given, "Runner.num_iterations=2", config="cartpole.gin")  # A resume needs no such flag.
    chances = np.concatenate([episode.action_probabilities for episode in open_dataset(tmp_path).episodes])
    assert chances.max() == pytest.approx(1 - first / 2) and len(metrics(tmp_path)) == 2


def test_a_new_agent_still_begins_at_random(tmp_path):
    train_tiny(tmp_path, "Runner.num_iterations=1")
    assert open_dataset(tmp_path).episodes[0].action_probabilities[0] == 0.5


def test_a_files_decay_period_is_said_to_be_idle_in_a_run_that_begins_from_a_policy(
    tiny_run, tmp_path, capsys
):
    (tmp_path / "mine.gin").write_text("Agent.epsilon_decay_period = 60\nDQNNetwork.hidden_sizes = (4,)")
    flags = (f"--gin_files={tmp_path}/mine.gin", f"--init_checkpoint_dir={tiny_run}", "--dry_run")
    train("", *flags, config="cartpole.gin")
    assert "Ignoring Agent.epsilon_decay_period" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "then"),
    [
        ("offline/bcq", "Agent.target_update_period = 8000"),
        ("rainbow", "Agent.name = 'c51'"),
    ],
)
@pytest.mark.parametrize("version", ["0.1.2", "0.3.0"])
def test_only_a_run_of_an_earlier_release_keeps_a_default_that_has_changed(config, then, version):
    def settled(*bindings, begun=None):
        return settle(load_config([f"configs/{config}.gin"], bindings, offline="/" in config), pong, begun)

    pong = atari_environment("Pong")
    first = settled(then)
    resumed, is_kept = settled(begun=begun_in(version, first, pong)), version == "0.1.2"
    assert (resumed.bindings == first.bindings) == is_kept
    assert any(f"began with {then}, and keeps it" in note for note in resumed.notes) == is_kept


def test_a_saved_config_leaves_the_torso_to_the_frames():
    """The launcher gives its jobs the text of a config that has not met its data."""
    text = load_config(["configs/offline/dqn.gin"], offline=True).text
    config = settle(load_config(text=text, offline=True), custom_environment("mine", (4, 24, 24), 2), None)
    assert config.bindings["Agent.torso"] == "@NatureTorso"


def test_values_that_a_command_forces_outlast_settling():
    config = with_values(load_config(["configs/dqn.gin"]), {"Runner.training_steps": 7})
    assert settle(config, atari_environment("Pong"), None).runner.training_steps == 7


def begun_in(version, config, spec):
    platform = dataclasses.replace(UNKNOWN_PLATFORM, versions={"batch_rl": version})
    return Manifest(environment=spec, agent=config.agent.name, settings=config.bindings).with_iteration(
        platform
    )


def test_a_fine_tuned_run_that_began_with_a_decay_is_not_told_that_it_has_none(tmp_path):
    (tmp_path / "mine.gin").write_text("Agent.epsilon_decay_period = 60")
    pong, config = atari_environment("Pong"), load_config(["configs/dqn.gin", f"{tmp_path}/mine.gin"])
    resumed = settle(config, pong, begun_in("0.2.0", settle(config, pong, None), pong), inherits=True)
    assert resumed.agent.epsilon_schedule is None
    assert "Agent.epsilon_decay_period" not in check_reads(resumed, pong).unread


@pytest.mark.parametrize("offline", [False, True])
def test_an_own_agent_that_was_called_pqn_resumes_as_it_began(offline):
    """In version 0.2 it had DQN's replay and padded torso. PQN itself runs neither offline nor on one emulator."""

    def load(name):
        own = ["Environment.game_name='Pong'", "Agent.loss=@dqn_loss", "NatureTorso.motion_gain=2"]
        return load_config([], [*own, f"Agent.name={name}"], offline=offline)

    pong = atari_environment("Pong")
    first = with_values(settle(load("mine"), pong, None), {"Agent.name": "pqn"})
    assert settle(load("pqn"), pong, begun_in("0.2.0", first, pong)).bindings == first.bindings
