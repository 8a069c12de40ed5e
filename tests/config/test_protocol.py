import dataclasses

import pytest

from batch_rl import atari_environment
from batch_rl.config.load import load_config
from batch_rl.config.protocol import describe_protocol

PONG = atari_environment("Pong")


def describe(name, *bindings, spec=PONG):
    return describe_protocol(load_config([f"configs/{name}.gin"], bindings), spec)


@pytest.mark.parametrize("name", ["dqn", "dqn_replay"])
def test_length_evaluation_and_compute_are_no_part_of_the_protocol(name):
    bindings = "Runner.num_iterations=2", "Agent.epsilon_eval=0.1", "Runner.compute_path='xla'"
    assert describe(name, *bindings) == "the 2019 protocol"


@pytest.mark.parametrize(
    "name",
    ["expert", "pqn", "dqn_adam", "dqn_fast", "laptop", "quickstart", "quantile", "c51", "rem", "random"],
)
def test_no_other_config_claims_it(name):
    assert describe(name).startswith("not the 2019 protocol: ")


@pytest.mark.parametrize(
    "binding",
    [
        "Agent.gamma = 0.9",
        "Environment.terminal_on_life_loss = True",
        "Optimizer.max_grad_norm = 10.0",
        "dqn_loss.loss_type = 'mse'",
    ],
)
def test_one_difference_is_named(binding):
    assert describe("dqn", binding) == f"not the 2019 protocol: {binding}"


def test_the_torso_and_the_environment_count():
    assert "@NatureTorso" in describe("dqn", "NatureTorso.padding='VALID'")
    plain = dataclasses.replace(PONG, sticky_probability=0.0)
    assert describe("dqn", spec=plain) == "not the 2019 protocol: sticky_probability 0.0"
