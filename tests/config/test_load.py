import dataclasses
import re

import pytest
from helpers import REPOSITORY

from batch_rl import UserError
from batch_rl.config.environment import online_environment
from batch_rl.config.load import load_config

SHIPPED = sorted(path.relative_to(REPOSITORY).as_posix() for path in REPOSITORY.glob("configs/**/*.gin"))


def load(*bindings, config="configs/dqn.gin", **options):
    return load_config([str(config)], bindings, **options)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_configs_load_without_notes_or_translation_and_round_trip(name, monkeypatch):
    offline = "offline" in name
    with monkeypatch.context() as patch:
        patch.delattr("batch_rl.config.load.translate")
        # This one goes after an agent's config, which names the game.
        game = ["Environment.game_name='Pong'"] * name.endswith("fine_tune.gin")
        config = load(*game, config=name, offline=offline)
        assert load_config(text=config.text, offline=offline).bindings == config.bindings
    assert not config.notes
    if offline:
        assert (config.environment.game_name, config.environment.sticky_actions) == (None, None)
    elif config.agent.name == "dqn":
        assert load(*game, "LoggedDQNAgent.gamma=0.5", config=name).bindings == {
            **config.bindings,
            "Agent.gamma": "0.5",
        }


def test_dqn_gin_spells_out_the_defaults():
    spelt, bare = load(), load_config(bindings=["Environment.game_name='Pong'"])
    assert online_environment(spelt) == online_environment(bare)
    differing = {key for key in spelt.bindings if spelt.bindings[key] != bare.bindings[key]}
    assert differing == {"Environment.sticky_actions", "Runner.max_steps_per_episode"}  # Defaults of None.


@pytest.mark.parametrize(
    ("name", "optimizer", "rate", "eps", "binding"),
    [
        ("dqn", "rmsprop", 2.5e-4, 1e-5, "dqn_loss.loss_type = 'huber'"),
        ("c51", "adam", 2.5e-4, 3.125e-4, "CategoricalNetwork.num_atoms = 51"),
        ("quantile", "adam", 5e-5, 3.125e-4, "QuantileNetwork.num_atoms = 200"),
        ("multi_head_dqn", "adam", 5e-5, 3.125e-4, "transform_strategy = 'IDENTITY'"),
        ("rem", "adam", 5e-5, 3.125e-4, "transform_strategy = 'STOCHASTIC'"),
        ("cql_1pct", "adam", 5e-5, 3.125e-4, "minq_weight = 4.0"),
        ("cql_10pct", "adam", 5e-5, 3.125e-4, "subset = 'paper:10%'"),
        ("bcq", "adam", 6.25e-5, 1.5e-4, "threshold = 0.3"),
    ],
)
def test_offline_configs_have_the_published_settings(name, optimizer, rate, eps, binding):
    config = load(config=f"configs/offline/{name}.gin", offline=True)
    assert dataclasses.astuple(config.optimizer)[:3] == (optimizer, rate, eps)
    assert binding in config.text


@pytest.mark.parametrize(
    ("binding", "key", "value"),
    [
        ("atari_lib.create_atari_environment.game_name=Breakout", "Environment.game_name", "'Breakout'"),
        ("Environment.game_name = ALE/MsPacman-v5  # a comment", "Environment.game_name", "'MsPacman'"),
        ("create_atari_environment.sticky_actions=false", "Environment.sticky_actions", "False"),
        ("Environment.sticky_actions='False'", "Environment.sticky_actions", "False"),
        ("Runner.training_steps=2.5e5", "Runner.training_steps", "250000"),
        ("Runner.training_steps=1,000,000", "Runner.training_steps", "1000000"),
        ("Agent.replay_scheme=prioritised", "Agent.replay_scheme", "'prioritized'"),
        ("steps = 7\nRunner.training_steps = %steps", "Runner.training_steps", "7"),
        ("Runner:\n  seed = 9", "Runner.seed", "9"),
    ],
)
def test_bindings_with_one_meaning_are_understood(binding, key, value):
    assert load(binding).bindings[key] == value


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Runner.trainig_steps=5", "Did you mean Runner.training_steps?"),
        ("Runer.training_steps=5", "Did you mean Runner?"),
        ("Runner.gamma=0.5", "Did you mean Agent.gamma?"),
        ("LoggedDQNAgent.gama=0.5", "Did you mean gamma?"),
        ("training_step=5", "Write Runner.training_steps"),
        ("game=Breakout", "Write Environment.game_name"),
        ("loss_type=mse", "Write dqn_loss.loss_type"),
        ("Runner.training_steps", "A binding looks like"),
        ("Environment.game_name='Pong", "A binding looks like"),
        ("Environment.sticky_actions='no way'", "must be True or False"),
        ("Runner.training_steps=0", "training_steps must be at least 1"),
        ("Runner.training_steps=-5", "training_steps must be at least 0"),
        ("Runner.training_steps=2.5", "a whole number"),
        ("Runner.training_steps=True", "a whole number"),
        ("Runner.num_iterations=0", "num_iterations must be between 1"),
        ("Agent.gamma=1.5", "between 0 and 1"),
        ("Optimizer.beta2=1", "at least 0 and below 1"),
        ("Agent.gamma=0,99", "a number such as 0.5"),
        ("Agent.replay_capacity=100", "smaller than the warm-up"),
        ("Agent.loss=@dqn_los", "Did you mean dqn_loss?"),
        ("Agent.name='dqm'", "Did you mean dqn?"),
        ("Environment.game_name='PongNoFrameskip-v4'", "means sticky actions off, but they are set to on"),
        ("import no_such_module", "cannot import no_such_module"),
        ("include 'dqn_adm.gin'", "Did you mean configs/dqn_adam.gin?"),
    ],
)
def test_mistakes_name_the_fix(binding, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(binding)


def saved_on_windows(folder, encoding):
    text = "# Réglages\n" + (REPOSITORY / "configs/dqn_adam.gin").read_text()
    (folder / "my config.gin").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return folder / "my config.gin"


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(tmp_path):
    path = saved_on_windows(tmp_path, "utf-8-sig")
    assert load(config=path).bindings == load(config="configs/dqn_adam.gin").bindings


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    with pytest.raises(UserError, match=r"my config\.gin is not UTF-8 text\. Save it"):
        load(config=saved_on_windows(tmp_path, encoding))


def test_several_files_in_one_flag_and_the_order_of_precedence():
    config = load(
        "Runner.seed=1",
        "Runner.num_envs=2",
        config="configs/dqn_fast.gin,configs/laptop.gin",
        overrides={"Runner.seed": 3},
    )
    assert (config.runner.num_iterations, config.runner.num_envs, config.runner.seed) == (30, 2, 3)


def test_files_that_are_not_configs(tmp_path):
    with pytest.raises(UserError, match="no gin file"):
        load(config="./dqn.gin")  # The user's own, from the wrong folder: ours must not stand in.
    (tmp_path / "loop.gin").write_text("include 'loop.gin'")
    with pytest.raises(UserError, match="includes itself"):
        load(config=tmp_path / "loop.gin")
    (tmp_path / "big.gin").write_text("#" * 2**21)
    with pytest.raises(UserError, match="larger than 1 MB"):
        load(config=tmp_path / "big.gin")
    (tmp_path / "bad.gin").write_text("Runner.seed = 1\nRunner.seed 2\n")
    with pytest.raises(UserError, match=r"bad\.gin, line 2: cannot read `Runner\.seed 2`"):
        load(config=tmp_path / "bad.gin")


def test_agent_name_must_agree_with_the_config():
    with pytest.raises(UserError, match="--agent_name=quantile contradicts the config, which selects dqn"):
        load(agent_name="quantile")
    assert (
        load(config="configs/offline/rem.gin", offline=True, agent_name="multi_head_dqn").agent.name == "rem"
    )
    assert load_config(bindings=["Environment.game_name='Pong'"], agent_name="random").agent.network is None


@pytest.mark.parametrize(
    "binding",
    [
        "Optimizer.layer_decay=0.1",
        "Environment.level=1",
        "WrappedReplayBuffer.chunk_size=4",
        "level=1",
    ],
)
def test_an_unknown_name_gets_no_suggestion_that_means_something_else(binding):
    with pytest.raises(UserError) as refusal:
        load(binding)
    assert "Did you mean" not in str(refusal.value) and "Write Env" not in str(refusal.value)


def test_stack_size_is_pointed_to_where_it_is():
    with pytest.raises(UserError, match=r"Did you mean Environment\.stack_size\?"):
        load("Agent.stack_size=4")


def test_a_prioritised_replay_past_its_limit():
    with pytest.raises(UserError, match="at most 100,000,000 steps"):
        load("Agent.replay_scheme='prioritized'", "Agent.replay_capacity=1e9")
