"""Runner.precision and Runner.deterministic."""

import re

import jax
import numpy as np
import pytest
from helpers import manifest, train_tiny

from batch_rl import UserError, atari_environment
from batch_rl.agents.compute import choose_compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config


@pytest.mark.parametrize(("binding", "expected"), [("None", "HIGHEST"), ("'tensorfloat32'", "HIGH")])
def test_every_product_on_a_gpu_has_the_runs_precision(binding, expected):
    config = load_config(
        ["configs/dqn.gin"], [f"Runner.precision={binding}", "Runner.compute_path='accelerator'"]
    )
    policy = Policy(config.agent, atari_environment("Pong"), config.runner.compute())
    learner = Learner(config.agent, config.optimizer, policy, 0)
    state, frames = learner.state_shapes(), np.zeros((32, 5, 84, 84), np.uint8)
    update = learner._several.trace(
        state._replace(target=None), state.target, frames, np.zeros((6, 32), "u4")
    )
    for traced in (update, policy._preferences.trace(state.online, frames[:, :4], None, True, None)):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
        assert len(products) >= 5 and all(re.search(rf"precision.*\b{expected}\b", line) for line in products)


def test_unset_they_follow_what_jax_was_told(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=false")
    with jax.default_matmul_precision("bfloat16"):
        found = [choose_compute("xla"), choose_compute("xla", "float32", True)]
    assert [(c.precision, c.deterministic) for c in found] == [("bfloat16", False), ("float32", True)]


def test_the_manifest_records_both_and_a_resumed_run_may_change_them(tmp_path, capsys):
    train_tiny(tmp_path, "Runner.num_iterations=1")
    train_tiny(tmp_path, "Runner.num_iterations=2", "Runner.precision=bfloat16", "Runner.deterministic=False")
    platforms = [change["platform"] for change in manifest(tmp_path)["platforms"]]
    assert [(p["precision"], p["deterministic"]) for p in platforms] == [
        ("float32", True),
        ("bfloat16", False),
    ]
    assert "precision" in capsys.readouterr().out


def test_an_unknown_precision_lists_the_choices():
    with pytest.raises(UserError, match=r"Runner\.precision.*tensorfloat32"):
        load_config(["configs/dqn.gin"], ["Runner.precision='tf16'"])
