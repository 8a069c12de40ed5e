"""Gin files in the names of google-research/batch_rl and Dopamine mean the same experiment as ours."""

import re

import pytest
from helpers import train_tiny

from batch_rl import UserError, open_dataset
from batch_rl.config.load import load_config

IMPORTS = """
import dopamine.discrete_domains.atari_lib
import batch_rl.baselines.agents.dqn_agent
import gin.tf.external_configurables
"""
RMSPROP = """
{agent}.optimizer = @tf.train.RMSPropOptimizer()
tf.train.RMSPropOptimizer.learning_rate = 0.00025
tf.train.RMSPropOptimizer.decay = 0.95
tf.train.RMSPropOptimizer.momentum = 0.0
tf.train.RMSPropOptimizer.epsilon = 0.00001
tf.train.RMSPropOptimizer.centered = True
"""


def adam(rate):
    return f"""
tf.train.AdamOptimizer.learning_rate = {rate}
{{agent}}.optimizer = @tf.train.AdamOptimizer()
tf.train.AdamOptimizer.epsilon = 0.0003125
"""


def old_file(agent, runner, buffer, extra):
    values = {
        "gamma": 0.99,
        "update_horizon": 1,
        "min_replay_history": 20000,
        "update_period": 4,
        "target_update_period": 8000,
        "epsilon_train": 0.01,
        "epsilon_eval": 0.001,
        "epsilon_decay_period": 250000,
        "tf_device": "/gpu:0",
    }
    lines = [
        *(f"{agent}.{name} = {value!r}" for name, value in values.items()),
        "atari_lib.create_atari_environment.game_name = 'Pong'",
        "atari_lib.create_atari_environment.sticky_actions = True",
        *(
            f"{runner}.{b}"
            for b in (
                "num_iterations = 200",
                "training_steps = 250000",
                "evaluation_steps = 125000",
                "max_steps_per_episode = 27000",
            )
        ),
        f"{buffer}.{'max' if buffer == 'ReplayBuffer' else 'replay'}_capacity = 1000000",
        f"{buffer}.batch_size = 32",
    ]
    return IMPORTS + "\n".join(lines) + "\n" + extra.format(agent=agent)


UNIFORM = "{agent}.replay_scheme = 'uniform'\n"
QUANTILE = "{agent}.num_atoms = 200\n" + UNIFORM + adam(0.00005)
HEADS = "{agent}.num_heads = 200\n" + adam(0.00005)
OFFLINE = ("FixedReplayRunner", "WrappedFixedReplayBuffer")
JAX = """
JaxDQNAgent.optimizer = 'adam'
create_optimizer.learning_rate = 6.25e-5
create_optimizer.eps = 1.5e-4
create_agent.agent_name = 'jax_dqn'
create_agent.debug_mode = True
create_runner.schedule = 'continuous_train_and_eval'
"""
OLD_FILES = {
    "dqn": ("dqn", old_file("LoggedDQNAgent", "Runner", "WrappedLoggedReplayBuffer", RMSPROP)),
    "quantile": (
        "quantile",
        old_file("LoggedQuantileAgent", "LoggedRunner", "WrappedLoggedPrioritizedReplayBuffer", QUANTILE),
    ),
    "dqn_adam": ("dqn", old_file("JaxDQNAgent", "Runner", "ReplayBuffer", JAX)),
    "offline/dqn": ("dqn", old_file("FixedReplayDQNAgent", *OFFLINE, RMSPROP)),
    "offline/quantile": ("quantile", old_file("FixedReplayQuantileAgent", *OFFLINE, QUANTILE)),
    "offline/cql": (
        "quantile",
        old_file("FixedReplayQuantileAgent", *OFFLINE, QUANTILE + "{agent}.minq_weight = 1.0"),
    ),
    "offline/multi_head_dqn": (
        "multi_head_dqn",
        old_file("FixedReplayMultiHeadDQNAgent", *OFFLINE, HEADS + "{agent}.transform_strategy = 'IDENTITY'"),
    ),
    "offline/rem": (
        "multi_head_dqn",
        old_file(
            "FixedReplayMultiHeadDQNAgent", *OFFLINE, HEADS + "{agent}.transform_strategy = 'STOCHASTIC'"
        ),
    ),
    "offline/c51": (
        "c51",
        old_file(
            "FixedReplayRainbowAgent",
            "FixedReplayRunner",
            "WrappedPrioritizedReplayBuffer",
            "{agent}.num_atoms = 51\n{agent}.vmax = 10.\ncreate_agent.agent_name = 'rainbow'\n"
            + UNIFORM
            + adam(0.00025),
        ),
    ),
}


def load_old(name, *bindings, agent_name=None):
    return load_config(
        text=OLD_FILES[name][1], bindings=bindings, offline="offline" in name, agent_name=agent_name
    )


@pytest.mark.parametrize("with_flag", [False, True])
@pytest.mark.parametrize("name", OLD_FILES)
def test_an_old_file_equals_ours(name, with_flag):
    old = load_old(name, agent_name=OLD_FILES[name][0] if with_flag else None)
    same = [
        "Environment.game_name='Pong'",
        "Environment.sticky_actions=True",
        "Runner.max_steps_per_episode=27000",
    ]
    assert old.bindings == load_config([f"configs/{name}.gin"], same, offline="offline" in name).bindings
    assert any("tf_device is ignored" in note for note in old.notes)


@pytest.mark.parametrize(
    "name",
    [
        "dqn",
        "quantile",
        "random",
        "offline/dqn",
        "offline/c51",
        "offline/quantile",
        "offline/rem",
        "offline/multi_head_dqn",
    ],
)
def test_old_config_paths(name):
    folder, _, agent = name.rpartition("/")
    path = f"batch_rl/{'fixed_replay' if folder else 'baselines'}/configs/{agent}.gin"
    assert load_config([path], offline=bool(folder)).agent.name == agent


def test_the_random_agent():
    config = load_config(
        text=old_file("RandomAgent", "LoggedRunner", "WrappedLoggedReplayBuffer", RMSPROP),
        agent_name="random",
    )
    assert (config.agent.name, config.agent.network) == ("random", None)


@pytest.mark.parametrize(
    ("bindings", "subset"),
    [
        (["WrappedFixedReplayBuffer.replay_capacity=10000"], "paper:1%"),
        (["FixedReplayDQNAgent.replay_suffix=0"], "million:0"),
        (
            ["WrappedFixedReplayBuffer.replay_capacity=1e5", "FixedReplayDQNAgent.replay_suffix=49"],
            "million:49+paper:10%",
        ),
    ],
)
def test_old_ways_to_take_a_subset(bindings, subset):
    assert load_old("offline/dqn", *bindings).data.subset == subset


def test_bindings_for_what_is_not_selected_are_reported_and_not_merged():
    stray = [
        "LoggedQuantileAgent.gamma=0.1",
        "FixedReplayDQNAgent.gamma=0.2",
        "FixedReplayRunner.num_iterations=3",
        "tf.train.AdamOptimizer.learning_rate=1",
    ]
    config = load_old("dqn", *stray, agent_name="dqn")
    assert config.bindings == load_old("dqn").bindings
    assert all(any(binding.partition("=")[0] in note for note in config.notes) for binding in stray)
    with pytest.raises(UserError, match=r"--agent_name=dqn\|quantile"):
        load_old("dqn", *stray)
    with pytest.raises(UserError, match="contradicts"):
        load_old("quantile", agent_name="dqn")


def test_unbound_parameters_have_the_old_defaults():
    def bare(*bindings):
        return load_config(bindings=["Environment.game_name='Pong'", *bindings])

    optimizer = bare("JaxDQNAgent.optimizer='rmsprop'").optimizer
    assert (optimizer.initial_scale, optimizer.decay, optimizer.centered) == (0, 0.999, False)
    assert bare("LoggedDQNAgent.optimizer=@tf.train.AdamOptimizer()").optimizer.learning_rate == 1e-3
    assert bare("LoggedQuantileAgent.gamma=0.9").agent.replay_scheme == "prioritized"
    assert (
        bare("create_runner.schedule='continuous_train'", "Runner.evaluation_steps=5").runner.evaluation_steps
        == 0
    )


def test_two_ways_to_choose_a_subset_conflict():
    with pytest.raises(UserError, match="both choose a subset"):
        load_old(
            "offline/dqn", "WrappedFixedReplayBuffer.replay_capacity=10000", "OfflineData.subset='top:5%'"
        )


def test_dopamines_distributional_agents():
    bindings = [
        "Environment.game_name='Pong'",
        "JaxRainbowAgent.num_atoms=21",
        "PrioritizedSamplingDistribution.max_capacity=1_000_000",
    ]
    config = load_config(bindings=bindings)
    assert (config.agent.name, config.bindings["CategoricalNetwork.num_atoms"]) == ("c51", "21")


def test_old_bindings_on_top_of_our_configs():
    def optimizer(name, *bindings):
        return load_config([f"configs/{name}.gin"], bindings).optimizer

    assert optimizer("dqn", "tf.train.RMSPropOptimizer.learning_rate=0.5").learning_rate == 0.5
    assert optimizer("dqn_adam", "create_optimizer.eps=0.5").eps == 0.5
    switched = optimizer("dqn", "LoggedDQNAgent.optimizer=@tf.train.AdamOptimizer()")
    assert (switched.name, switched.learning_rate) == ("adam", 1e-3)


@pytest.mark.parametrize(
    "binding",
    [
        "Runner.clip_rewards=False",
        "LoggedDQNAgent.optimizer=@tf.train.MomentumOptimizer()",
        "LoggedDQNAgent.epsilon_fn=@dqn_agent.cosine_epsilon",
        "tf.train.RMSPropOptimizer.use_locking=True",
        "OfflineClassyCQLAgent.td_coefficient=1.0",
        "create_runner.schedule='eval'",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(binding):
    with pytest.raises(UserError, match=re.escape(binding.partition("=")[0]) + ".* not supported"):
        load_old("dqn", binding)


@pytest.mark.parametrize(
    ("name", "bindings", "options", "note"),
    [
        ("dqn_adam", ["create_agent.agent_name='jax_rainbow'"], {}, "agent_name is ignored.* select dqn"),
        ("offline/multi_head_dqn", [], {"agent_name": "rem"}, "=rem is ignored.* select multi_head_dqn"),
        ("offline/rem", ["FixedReplayMultiHeadDQNAgent.num_heads=1"], {}, "plain DQN"),
        (
            "dqn",
            ["Optimizer.learning_rate=1e-4", "LoggedDQNAgent.optimizer=@tf.train.AdamOptimizer()"],
            {},
            "in place of the earlier Optimizer.learning_rate",
        ),
        (
            "offline/dqn",
            ["FixedReplayDQNAgent.replay_suffix=3"],
            {"overrides": {"OfflineData.subset": "10%"}},
            r"--subset=million:3\+10%",
        ),
    ],
)
def test_a_setting_that_loses_to_another_is_reported(name, bindings, options, note):
    def notes(*bindings, **options):
        config = load_config(text=OLD_FILES[name][1], bindings=bindings, offline="offline" in name, **options)
        return "\n".join(config.notes)

    assert re.search(note, notes(*bindings, **options))
    assert not re.search(note, notes())


@pytest.mark.parametrize(
    ("name", "binding", "expected"),
    [
        ("dqn", "Runner.game_name='Qbert'", {"Environment.game_name": "'Qbert'"}),
        (
            "dqn",
            "LoggedDQNAgent.epsilon_fn=@dqn_agent.identity_epsilon",
            {"Agent.epsilon_schedule": "'constant'"},
        ),
        ("dqn", "DQNAgent.stack_size=4", {"Environment.stack_size": "4"}),
        ("dqn", "DQNAgent.observation_shape=(84, 84)", {}),
        ("dqn", "DQNAgent.network=@atari_lib.NatureDQNNetwork", {}),
        ("dqn", "Runner.create_environment_fn=@atari_lib.create_atari_environment", {}),
        ("offline/cql", "FixedReplayQuantileAgent.min_q_weight=4.0", {"cql_loss.minq_weight": "4.0"}),
    ],
)
def test_more_old_names_mean_what_they_meant(name, binding, expected):
    assert load_old(name, binding).bindings == load_old(name).bindings | expected


def test_a_constant_epsilon_holds_from_the_first_step(tmp_path):
    train_tiny(tmp_path, "Runner.num_iterations=1", "DQNAgent.epsilon_fn=@dqn_agent.identity_epsilon")
    assert open_dataset(tmp_path).episodes[0].action_probabilities[0] in (
        pytest.approx(0.15),
        pytest.approx(0.85),
    )


def test_the_buffer_of_dopamines_offline_lab():
    text = """
JaxDQNAgent.update_period = 1
JaxDQNAgent.target_update_period = 2000
JaxFixedReplayBuffer.replay_capacity = 50000
JaxFixedReplayBuffer.batch_size = 128
"""
    config = load_config(text=text, offline=True)
    assert (config.agent.update_period, config.agent.target_update_period, config.agent.batch_size) == (
        1,
        2000,
        128,
    )
    assert config.data.subset == "paper:5%"


def test_a_gin_constant(tmp_path, monkeypatch):
    (tmp_path / "my_constants.py").write_text("import gin\ngin.constant('my_constants.DISCOUNT', 0.5)")
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        load_old(
            "dqn",
            "import my_constants",
            "DQNAgent.gamma=%my_constants.DISCOUNT",
            "LoggedDQNAgent.gamma=%DISCOUNT",
        ).agent.gamma
        == 0.5
    )


@pytest.mark.parametrize(
    ("name", "binding", "note"),
    [
        (
            "offline/c51",
            "WrappedPrioritizedReplayBuffer.replay_capacity=50000",
            "never read.*all of the data. Here 50000",
        ),
        ("offline/dqn", "FixedReplayDQNAgent.replay_suffix=0", "every shard. Here it means shard 0"),
        ("offline/cql", "", "first 1% of each shard.*--subset=paper:1%"),
    ],
)
def test_where_the_old_code_used_other_data_a_note_says_so(name, binding, note):
    assert re.search(note, " ".join(load_old(name, binding).notes))


@pytest.mark.parametrize(
    ("binding", "nearest"),
    [
        ("MultiNetworkDQNAgent.num_networks=4", "configs/rem.gin"),
        ("create_gym_environment.environment_name='CartPole'", "configs/cartpole.gin"),
    ],
)
def test_a_file_that_cannot_run_is_pointed_to_our_nearest(binding, nearest):
    with pytest.raises(UserError, match=nearest):
        load_config(text=f"DQNAgent.network = @gym_lib.CartpoleDQNNetwork\n{binding}")
    assert load_config([nearest]).agent.network


def dopamine_file(*groups):
    """Each group is a selector, and then its bindings."""
    common = old_file(groups[0][0], "Runner", "ReplayBuffer", "").replace(
        "tf_device = '/gpu:0'", "seed = None"
    )
    return common + "".join(f"{selector}.{b}\n" for selector, *bindings in groups for b in bindings)


LEVELS = ("kappa = 1.0", "num_tau_samples = 64", "num_tau_prime_samples = 64", "num_quantile_samples = 32")
ATOMS = ("num_atoms = 51", "vmax = 10.")
SLOW_ADAM = ("create_optimizer", "learning_rate = 0.00005", "eps = 0.0003125")
FAST_ADAM = ("create_optimizer", "learning_rate = 0.0000625", "eps = 0.00015")
JAX_BASE = ("JaxDQNAgent", "optimizer = 'adam'")
TF_BASE = ("RainbowAgent", "update_horizon = 3", "optimizer = @tf.train.AdamOptimizer()")
FULL = ("JaxFullRainbowAgent", "dueling = True", "double_dqn = True", *ATOMS)


@pytest.mark.parametrize(
    ("ours", "old_name", "groups"),
    [
        (
            "iqn",
            "jax_implicit_quantile",
            [("JaxImplicitQuantileAgent", "update_horizon = 3", *LEVELS), SLOW_ADAM],
        ),
        (
            "iqn",
            "implicit_quantile",
            [
                (*TF_BASE, "replay_scheme = 'uniform'"),
                ("ImplicitQuantileAgent", *LEVELS),
                ("tf.train.AdamOptimizer", "learning_rate = 0.00005", "epsilon = 0.0003125"),
            ],
        ),
        ("rainbow", "jax_rainbow", [("JaxRainbowAgent", "update_horizon = 3", *ATOMS), FAST_ADAM]),
        (
            "rainbow",
            "rainbow",
            [
                (*TF_BASE, *ATOMS),
                ("tf.train.AdamOptimizer", "learning_rate = 0.0000625", "epsilon = 0.00015"),
            ],
        ),
        *(
            ("full_rainbow", name, [(*JAX_BASE, "update_horizon = 3"), (*FULL, "noisy = True"), FAST_ADAM])
            for name in ("full_rainbow", "jax_rainbow")
        ),
    ],
)
def test_dopamines_files_for_iqn_and_rainbow_equal_ours(ours, old_name, groups):
    text = dopamine_file(*groups, ("create_agent", f"agent_name = '{old_name}'"))
    expected = load_config([f"configs/{ours}.gin"], ["Runner.max_steps_per_episode=27000"]).bindings
    for flag in (None, old_name):
        old = load_config(text=text, agent_name=flag)
        assert old.bindings == expected
        assert not any("ignored" in note.lower() for note in old.notes)


def test_what_dopamines_classes_imposed_still_holds():
    def load(*bindings):
        return load_config(bindings=["Environment.game_name='Pong'", *bindings])

    config = load("JaxImplicitQuantileAgent.replay_scheme='prioritized'", "JaxDQNAgent.gamma=0.5")
    assert (config.agent.replay_scheme, config.agent.gamma) == ("uniform", 0.99)
    assert config.bindings["IQNNetwork.num_levels"] == "32" and len(config.notes) == 2
    agent = load("JaxFullRainbowAgent.noisy=False", "JaxDQNAgent.epsilon_train=0.2").agent
    assert (agent.epsilon_train, agent.epsilon_schedule, agent.double_q) == (0.2, None, True)
    assert load("JaxFullRainbowAgent.noisy=True", "Agent.epsilon_train=0.2").agent.epsilon_train == 0.2
    assert load("AtariPreprocessing.terminal_on_life_loss=True").environment.terminal_on_life_loss
    with pytest.raises(UserError, match="distributional is not supported"):
        load("JaxFullRainbowAgent.distributional=False")


@pytest.mark.parametrize("label", ["iqn", "my_iqn"])
def test_a_label_does_not_change_an_old_files_agent(label):
    text = dopamine_file(("JaxImplicitQuantileAgent", *LEVELS))
    labelled = load_config(text=text, bindings=[f"Agent.name='{label}'"])
    assert labelled.bindings == load_config(text=text).bindings | {"Agent.name": repr(label)}
    with pytest.raises(UserError, match="contradicts"):
        load_config(text=text, agent_name="dqn")


def test_a_methods_name_alone_never_trains_dqn():
    with pytest.raises(UserError, match=r"configs/iqn\.gin"):
        load_config(["configs/dqn.gin"], ["Agent.name='iqn'", "Agent.torso=@ImpalaTorso"])
    (note,) = load_config(["configs/dqn.gin"], ["Agent.name='cqll'", "Agent.augment=@random_shift"]).notes
    assert note.endswith("DQN's network and loss. Did you mean cql?")


def test_an_old_binding_on_top_of_our_iqn():
    config = load_config(["configs/iqn.gin"], ["JaxImplicitQuantileAgent.num_tau_samples=8"])
    assert config.bindings == load_config(["configs/iqn.gin"], ["IQNNetwork.num_levels=8"]).bindings


LAB = (
    "update_period = 1",
    "target_update_period = 2000",
    "min_replay_history = 32",
    "summary_writing_frequency = 2500",
)


def load_lab(name, *groups):
    text = dopamine_file(*groups, ("Runner", "training_steps = 62500")).replace(
        "ReplayBuffer.max_", "ReplayBuffer.replay_"
    )
    return load_config(
        text=text.replace("ReplayBuffer", "JaxFixedReplayBuffer"), offline=True, agent_name=name
    )


def test_the_offline_labs_dr3_equals_ours_with_its_periods_in_updates():
    network = "network = @networks.JAXDQNNetworkWithRepresentations"
    old = load_lab(
        "jax_dr3", (*JAX_BASE, *LAB, network), ("OfflineJaxDR3Agent", "dr3_coefficient = 0.1"), SLOW_ADAM
    )
    ours = load_config(["configs/offline/dr3.gin"], offline=True)
    assert {key: value for key, value in old.bindings.items() if value != ours.bindings[key]} == {
        "Agent.update_period": "1",
        "Agent.target_update_period": "2000",
        "Runner.training_steps": "62500",
        "Runner.max_steps_per_episode": "27000",
        "Environment.game_name": "'Pong'",
        "Environment.sticky_actions": "True",
    }


def test_the_offline_labs_rainbow():
    config = load_lab(
        "jax_rainbow",
        (*JAX_BASE, *LAB),
        (*FULL, "replay_scheme = 'uniform'", "network = @networks.ParameterizedRainbowNetwork"),
        ("OfflineJaxRainbowAgent", "td_coefficient = 1.0", "bc_coefficient = 0.1"),
        ("create_runner", "schedule = 'continuous_train'"),
        ("create_agent", "agent_name = 'full_rainbow'"),
        FAST_ADAM,
    )
    assert config.agent.loss.keywords == {"td_weight": 1, "minq_weight": 0.1}
    assert config.bindings["FullRainbowNetwork.noisy"] == "False" and config.agent.double_q
    assert config.runner.evaluation_steps == 125_000 and "twice as often" in " ".join(config.notes)


@pytest.mark.parametrize(
    "binding",
    [
        "Checkpointer.checkpoint_duration=2",
        "checkpointer.Checkpointer.keep_every=10",
        "Logger.logs_duration=4",
        "ReplayBuffer.checkpoint_duration=1",
        "ReplayBuffer.compress=False",
        "CollectorDispatcher.collectors=['console', 'pickle']",
        "WrappedLoggedReplayBuffer.max_sample_attempts=5",
    ],
)
def test_a_setting_that_changes_no_result_is_ignored_with_a_note(binding):
    config = load_old("dqn_adam", binding)
    assert config.bindings == load_old("dqn_adam").bindings
    assert any(
        binding.partition("=")[0].split(".")[-1] in note and "ignored" in note for note in config.notes
    )
