import json
import os
import re

import pytest
from helpers import BRIEF, as_flags, cli, digests, manifest, wait_for

from batch_rl import UserError
from batch_rl.jobs import _draft, _plan
from batch_rl.jobs._sweep import _split_values
from batch_rl.jobs.status import RunState, format_table, read_states


@pytest.fixture
def launch(tiny_run, tmp_path):
    flags = [f"--root={tmp_path}/runs", f"--replay_root={tiny_run.parents[1]}", "--seeds=1"]
    return lambda *more: cli(
        "launch", *flags, "--gin_files=configs/offline/dqn.gin", *as_flags([*BRIEF, *more])
    )


def test_commas_inside_a_value():
    assert _split_values("(8, 8), ((1,2),(3,4)),'a,b' ,@f") == ["(8, 8)", "((1,2),(3,4))", "'a,b'", "@f"]


def test_each_combination_has_a_folder(launch, capsys):
    launch("--sweep=subset=50%,top:50%", "--sweep=Agent.gamma=0.5,0.9", "--dry_run")
    names = [line.split(": ")[0] for line in capsys.readouterr().out.splitlines() if " -m " in line]
    assert names == [
        f"Agent.gamma={gamma},subset={subset}/CartPole-v1/1"
        for subset in ("50%", "top_50%")
        for gamma in (0.5, 0.9)
    ]


def test_a_long_sweep_builds_the_agents_at_its_ends_and_plays_once(tmp_path, monkeypatch, capsys):
    built, played = [], []
    build, play = _plan.build_trainer, _draft.random_play
    monkeypatch.setattr(_plan, "build_trainer", lambda c, *a: built.append(c.agent.gamma) or build(c, *a))
    monkeypatch.setattr(_draft, "random_play", lambda spec: played.append(spec) or play(spec))
    values = [n / 1000 for n in (*range(950, 1000), *range(900, 950))]
    sweep = f"--sweep=Agent.gamma={','.join(map(str, values))}"
    cli("launch", f"--root={tmp_path}", "--gin_files=configs/cartpole.gin", "--seeds=1", sweep, "--dry_run")
    assert (sorted(built), len(played)) == ([0.9, 0.999], 1)
    assert re.findall(r"^Agent\.gamma=([\d.]+)/", capsys.readouterr().out, re.M) == list(map(str, values))


def test_each_network_of_a_sweep_is_built(launch, monkeypatch):
    built, build = [], _plan.build_trainer
    monkeypatch.setattr(_plan, "build_trainer", lambda c, *a: built.append(c) or build(c, *a))
    launch("--sweep=DQNNetwork.hidden_sizes=(2,),(3,),(4,)", "--sweep=subset=50%,top:50%", "--dry_run")
    assert [config.bindings["DQNNetwork.hidden_sizes"] for config in built] == ["(2,)", "(3,)", "(4,)"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sweep=Agent.gamma=0.5,9"], "In the sweep's Agent.gamma=9: .*between 0 and 1"),
        (["--sweep=cql_loss.minq_weight=0.5,4"], "The sweep changes nothing"),
        (["--sweep=subset=1%,10%", "--subset=expert"], r"subset=expert\+10%"),
        (["--sweep=gin_files=configs/offline/quick.gin"], "NatureTorso takes frames"),
        (["--sweep=subset=50%,shards:9"], "In the sweep's subset=shards_9: .*no shard 9"),
        (["--sweep=replay_root=a,b"], "Name all the data in the sweep"),
        (["--sweep=gamma=0.5"], "Cannot read"),
        (["--sweep=Agent.name=" + "x" * 300], "too long"),
    ],
)
def test_a_bad_sweep_starts_nothing(launch, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        launch(*flags)
    assert not list(tmp_path.iterdir())


def test_swept_gin_files_apply_where_they_were_typed(launch, capsys):
    launch("--sweep=gin_files=configs/offline/dr3.gin", "--gin_files=configs/offline/iqn.gin", "--dry_run")
    assert re.findall(r"offline/(\w+)\.gin", capsys.readouterr().out) == ["dqn", "dr3", "iqn"]


def test_a_value_must_suit_every_game_and_dataset(tiny_run, cartpole_run, tmp_path):
    online = ["--games=Breakout,Pong", "--gin_files=configs/random.gin", "--sweep=Environment.mode=4"]
    with pytest.raises(UserError, match="Pong"):
        cli("launch", f"--root={tmp_path}/runs", *online)
    (tmp_path / "data/CartPole-v1").mkdir(parents=True)
    for seed, run in enumerate((cartpole_run, tiny_run), 1):  # Six shards, and five.
        (tmp_path / f"data/CartPole-v1/{seed}").symlink_to(run)
    offline = [f"--replay_root={tmp_path}/data", "--seeds=1-2", "--sweep=subset=shards:5"]
    with pytest.raises(UserError, match="CartPole-v1/2: "):
        cli("launch", f"--root={tmp_path}/runs", "--gin_files=configs/offline/bc.gin", *offline)
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_new_value_adds_only_its_jobs(launch, tmp_path, capsys):
    executor = "slurm" if os.environ.get("BATCH_RL_TEST_SLURM") else "local"
    root = tmp_path / "runs"

    def sweep(values):
        assert launch(f"--executor={executor}", f"--sweep=subset={values}") == 0
        wait_for(lambda: all(run.state == "finished" for run in read_states(root)))

    sweep("50%")
    before = digests(root / "subset=50%/CartPole-v1/1", "policies/*", "metrics.jsonl")
    sweep("50%,top:50%")
    assert "1 finished, 0 already queued or running, 1 to run" in capsys.readouterr().out
    assert digests(root / "subset=50%/CartPole-v1/1", "policies/*", "metrics.jsonl") == before
    assert manifest(root / "subset=top_50%/CartPole-v1/1")["fixed_data"]["subset"] == "top:50%"
    cli("status", root, "--json")
    assert [run["setting"] for run in json.loads(capsys.readouterr().out)] == ["subset=50%", "subset=top_50%"]


def test_status_groups_by_setting():
    states = {
        "a.b=1/Pong/1": "finished",
        "a.b=1/Pong/2": "failed",
        "a.b=2/Pong/1": "running",
        "bc/Pong/1": "finished",
    }
    runs = [RunState(name, name, state, 1, None, None, None, None, "") for name, state in states.items()]
    assert [line.split() for line in format_table(runs).splitlines()[1:]] == [
        ["bc/Pong/1", "finished", "1"],
        ["a.b=1:", "1", "finished,", "1", "failed"],
        ["Pong/1", "finished", "1"],
        ["Pong/2", "failed", "1"],
        ["a.b=2:", "1", "running"],
        ["Pong/1", "running", "1"],
        ["2", "finished,", "1", "failed,", "1", "running"],
    ]
    short = format_table(runs, max_rows=3).splitlines()[1:-1]
    assert [line.split()[:2] for line in short] == [["a.b=2:", "1"], ["Pong/1", "running"]]
