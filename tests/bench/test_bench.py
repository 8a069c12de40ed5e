"""The clock here moves only when a part does its work, so every figure can be worked by hand."""

import json
import time

import pytest
from helpers import as_flags, cli

from batch_rl import UserError
from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy
from batch_rl.envs.emulator import Emulator
from batch_rl.replay.fixed import FixedReplay
from batch_rl.replay.uniform import UniformReplay

MILLISECONDS = [
    (Emulator, "step", 1),
    (Policy, "preferences", 2),
    (UniformReplay, "draw", 4),
    (FixedReplay, "draw", 4),
    (Learner, "learn", 24),
]
PARTS = {"emulator": 1000, "acting": 500, "sampling": 250, "update": 1000 / 24, "evaluation": 1000 / 3}
RUN = (
    *("Runner.num_iterations=10", "Runner.training_steps=2000", "Runner.evaluation_steps=1000"),
    *("Runner.num_eval_envs=1", "Runner.compute_path=xla", "Runner.seed=1"),
    *("Agent.update_period=4", "Agent.batch_size=4", "DQNNetwork.hidden_sizes=(4,)"),
)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    spent = []

    def charge(owner, name, milliseconds):
        method = getattr(owner, name)

        def charged(*arguments):
            spent.append(milliseconds)
            return method(*arguments)

        monkeypatch.setattr(owner, name, charged)

    for cost in MILLISECONDS:
        charge(*cost)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent) / 1000)
    monkeypatch.setattr("batch_rl.bench.timing._WARM_UP_STEPS", 20)


def bench(tmp_path, *flags):
    cli("bench", *as_flags(RUN), *flags, "--seconds=4", f"--json={tmp_path}/new.json")
    return json.loads((tmp_path / "new.json").read_text())


def test_an_online_run_is_timed_projected_and_compared(tmp_path, capsys):
    earlier = {"game": "Pong", "agent": "dqn", "mode": "online", "platform": {"jax": "0.1"}}
    (tmp_path / "old.json").write_text(json.dumps({**earlier, "rates": {"emulator": 2000, "acting": 400}}))
    figures = bench(tmp_path, "--gin_files=configs/cartpole.gin", f"--compare={tmp_path}/old.json")
    # Four steps take 4 ms to emulate and 8 to act, and their update takes 4 to sample and 24 to learn.
    assert figures["rates"] == pytest.approx({**PARTS, "end_to_end": 100}, rel=0.02)
    shares = {"emulating": 0.1, "acting": 0.2, "sampling": 0.1, "learning": 0.6, "logging": 0}
    assert figures["shares"] == pytest.approx(shares, abs=0.01) and figures["limit"] == "learning"
    projection = figures["projection"]
    assert projection["steps"] == 20_000
    assert projection["one_run"]["seconds"] == pytest.approx([200 + 30] * 2, rel=0.02)
    assert projection["five_seeds"]["disk"] == [5 * size for size in projection["one_run"]["disk"]]
    output = " ".join(capsys.readouterr().out.split())
    assert "1,000 steps/s was 2,000 0.50x SLOWER Acting 500 actions/s was 400 1.25x Sampling" in output
    assert "jax was 0.1, and is" in output and "game was Pong, and is CartPole-v1" in output
    assert "agent was" not in output and "The limit is learning" in output


def test_an_offline_run_draws_four_batches_at_a_time(cartpole_run, tmp_path):
    figures = bench(tmp_path, "--gin_files=configs/offline/dqn.gin", f"--replay_dir={cartpole_run}")
    # A round is one draw and one call of the learner, and stands for 16 steps.
    assert figures["rates"] == pytest.approx({**PARTS, "end_to_end": 16_000 / 28}, rel=0.02)
    assert figures["shares"] == pytest.approx({"waiting_for_data": 1 / 7, "learning": 6 / 7, "logging": 0})
    assert figures["mode"] == "offline"


def test_a_file_without_figures_is_refused(tmp_path):
    (tmp_path / "old.json").write_text('{"rates": {"update": "fast"}}')
    with pytest.raises(UserError, match="does not hold figures"):
        bench(tmp_path, f"--compare={tmp_path}/old.json")
