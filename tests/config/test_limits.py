import pytest

from batch_rl import UserError
from batch_rl.config.load import load_config


def chain(length, end):
    return [*(f"M{i} = %M{i + 1}" for i in range(length)), f"M{length} = {end}", "Agent.gamma = %M0"]


def test_macros_may_nest_up_to_a_limit_and_only_a_circle_is_called_one():
    assert load_config(["configs/dqn.gin"], chain(40, 0.5)).agent.gamma == 0.5
    with pytest.raises(UserError, match="deeper than the limit of 100"):
        load_config(["configs/dqn.gin"], chain(101, 0.5))
    with pytest.raises(UserError, match="in a circle"):
        load_config(["configs/dqn.gin"], chain(40, "%M3"))


def test_macros_that_double_are_refused():
    doubling = [f"M{i} = [%M{i + 1}, %M{i + 1}]" for i in range(40)]
    with pytest.raises(UserError, match="limit of 200,000 values"):
        load_config(["configs/dqn.gin"], [*doubling, "M40 = 1", "Agent.gamma = %M0"])


def test_includes_that_double_are_refused(tmp_path):
    for i in range(30):
        (tmp_path / f"{i}.gin").write_text(f"include '{i + 1}.gin'\n" * 2)
    (tmp_path / "30.gin").write_text("Agent.gamma = 0.5\n")
    assert load_config(["configs/dqn.gin", str(tmp_path / "26.gin")]).agent.gamma == 0.5
    with pytest.raises(UserError, match="at most 100 gin files"):
        load_config(["configs/dqn.gin", str(tmp_path / "0.gin")])
