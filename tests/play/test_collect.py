import itertools
import os
import sys
from argparse import Namespace

import numpy as np
import pytest
from helpers import assert_same_steps, cli, digests, manifest, run, run_with

import batch_rl
from batch_rl import UserError, collect, open_dataset
from batch_rl.play._python_player import PythonPlayer


@pytest.fixture(scope="module")
def options():
    game = batch_rl.atari_environment("Breakout", screen_size=24, max_episode_steps=150)
    return {"game": game, "steps": 500, "num_envs": 3, "shard_steps": 200, "seed": 1}


@pytest.fixture(autouse=True)
def no_workers(monkeypatch):
    monkeypatch.setattr("batch_rl.envs.pool.usable_cores", lambda: 1)


def from_pixels(states):
    return states.reshape(len(states), -1)[:, 1::2].sum(axis=1) // 3 % 4


def test_the_log_holds_what_the_policy_saw_and_did_and_can_be_proved_and_rebuilt(tmp_path, options):
    seen = []

    def mine(states):
        seen.append(states)
        actions = (from_pixels(states).astype(int) + len(seen)) % 4
        return actions, (actions + 1) / 8

    data = collect(mine, tmp_path / "run", **options)
    assert 500 <= data.num_steps < 500 + 3 * 150 and manifest(tmp_path / "run")["agent"] == "mine"
    assert {states.shape for states in seen} == {(3, 24, 24, 4)}
    first = data.episodes[0]
    assert any(
        all(np.array_equal(seen[t][e, ..., -1], first.observations[t]) for t in range(len(first.actions)))
        for e in range(3)
    )
    for episode in data.episodes:
        np.testing.assert_array_equal(episode.action_probabilities, (episode.actions + 1) / 8)
    assert cli("verify", tmp_path / "run", "--resimulate=all") == 0
    assert cli("export", tmp_path / "run", tmp_path / "compact", "--format=compact") == 0
    assert cli("rebuild", tmp_path / "compact") == 0
    assert_same_steps(open_dataset(tmp_path / "compact"), data)


def test_actions_are_drawn_from_probabilities_by_the_seed(tmp_path, options):
    def leaning(states):
        assert states.shape == (3, 4, 24, 24)
        return [[0.0, 0.7, 0.2, 0.1]] * 3

    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        data = collect(leaning, tmp_path / name, **options | {"seed": seed, "channels_first": True})
    assert digests(tmp_path / "a") == digests(tmp_path / "b") != digests(tmp_path / "c")
    actions = np.concatenate([episode.actions for episode in data.episodes])
    np.testing.assert_allclose(np.bincount(actions) / len(actions), [0, 0.7, 0.2, 0.1], atol=0.06)
    chances = np.concatenate([episode.action_probabilities for episode in data.episodes])
    np.testing.assert_allclose(chances, np.array([0, 0.7, 0.2, 0.1])[actions], rtol=1e-6)


def test_a_long_episode_is_not_dropped_for_short_ones(tmp_path, options):
    """The first emulator never serves, and so plays until the time limit."""
    data = collect(lambda _: [0, 1, 1], tmp_path, **options | {"steps": 1, "max_episode_steps": 400})
    lengths = [len(episode.actions) for episode in data.episodes]
    assert len(lengths) == 3 and lengths[0] == 400 and lengths[1] < 200
    assert data.episodes[0].action_probabilities is None


def test_an_interrupted_collection_keeps_its_episodes_and_finishes_the_others(tmp_path, options):
    calls = itertools.count()

    def fails(states):
        """The first emulator never serves, and so plays until the time limit."""
        if next(calls) == 170:
            raise KeyboardInterrupt
        return [0, 1, 1]

    options = options | {"shard_steps": 10_000, "steps": 1, "max_episode_steps": 400}
    with pytest.raises(KeyboardInterrupt):
        collect(fails, tmp_path, **options)
    before = digests(tmp_path)
    assert open_dataset(tmp_path).num_episodes == 2
    for change, message in (({"seed": 2}, "seed: 1, not 2"), ({"name": "other"}, "name: fails, not other")):
        with pytest.raises(UserError, match=message):
            collect(fails, tmp_path, **options | change)
    assert len(collect(fails, tmp_path, **options).episodes[2].actions) == 400
    assert before.items() < digests(tmp_path).items() and not (tmp_path / ".unfinished.npz").exists()
    data = collect(fails, tmp_path, **options | {"steps": 2000})
    with np.load(tmp_path / "meta/meta.2.npz") as sidecar:
        assert set(sidecar["episode_emulator"]) == {6, 7, 8}
    made = next(calls)
    assert collect(fails, tmp_path, **options).num_steps == data.num_steps >= 2000 and next(calls) == made + 1
    assert cli("verify", tmp_path, "--resimulate=all") == 0
    assert cli("export", tmp_path, tmp_path.with_name("compact"), "--format=compact") == 0
    assert cli("rebuild", tmp_path.with_name("compact")) == 0


def test_probabilities_come_at_every_step_or_at_none(tmp_path, options):
    answers = iter([[1, 1, 1], np.full((3, 4), 0.25)])
    with pytest.raises(UserError, match="at every step of a dataset, or at none"):
        collect(lambda _: next(answers), tmp_path, **options)


NUMBERS = itertools.count()


def always(action):
    def policy(states):
        return [action] * len(states)

    return policy


def linear(weights):
    def policy(states):
        return [int(weights["head"].argmax())] * len(states)

    return policy


def configured(args, options):
    return lambda states: [args.action * options["factor"]] * len(states)


class Player:
    def __init__(self, action):
        self.action, self.calls, self.began = action, 0, []

    def __call__(self, states):
        self.calls += 1
        self.began.append(len(states))
        return [self.action] * len(states)


@pytest.mark.parametrize(
    ("make", "other", "named"),
    [
        (lambda: always(1), always(2), "action: 1, not 2"),
        (lambda: linear({"head": np.eye(4)[1]}), linear({"head": np.eye(4)[2]}), "weights"),
        (lambda: lambda states: [1] * 3, lambda states: [2] * 3, "its code"),
        (
            lambda: configured(
                Namespace(action=1, steps=next(NUMBERS)), {"factor": 1, "steps": next(NUMBERS)}
            ),
            configured(Namespace(action=2), {"factor": 1}),
            r"args.action: 1, not 2",
        ),
        (lambda: Player(1), Player(2), "action: 1, not 2"),
    ],
)
def test_another_policy_of_the_same_name_is_told_apart(tmp_path, options, make, other, named):
    options = options | {"max_episode_steps": 5}
    collect(make(), tmp_path, **options | {"steps": 1})
    with pytest.raises(UserError, match=f"another policy called .*{named}"):
        collect(other, tmp_path, **options | {"steps": 1})
    assert collect(make(), tmp_path, **options | {"steps": 30}).num_steps == 30


@pytest.mark.slow
def test_so_is_a_pytorch_network_with_other_weights():
    script = """
import json, d3rlpy, torch
from batch_rl.play._fingerprint import fingerprint
def make(seed):
    torch.manual_seed(seed)
    network = torch.nn.Linear(4 * 84 * 84, 4).to(torch.bfloat16)
    @torch.no_grad()
    def policy(states):
        return network(torch.from_numpy(states).flatten(1).bfloat16()).argmax(1)
    return policy
def clone(seed):
    torch.manual_seed(seed)
    algorithm = d3rlpy.algos.DiscreteBCConfig().create()
    algorithm.create_impl((4,), 2)
    return algorithm.predict
print(json.dumps([[fingerprint(kind(seed)) for seed in (0, 1, 0)] for kind in (make, clone)]))
"""
    for first, other, same in run_with("d3rlpy", script):
        assert first == same != other and first.keys() == other.keys()


def test_fire_on_reset_serves_for_a_policy_that_never_does_and_is_logged(tmp_path, options, capsys):
    def never_fires(states):
        return np.tile([0.5, 0, 0.25, 0.25], (len(states), 1))

    options = options | {"steps": 1, "max_episode_steps": 400}
    assert all(episode.truncated for episode in collect(never_fires, tmp_path / "waits", **options).episodes)
    assert "fire_on_reset=True" in capsys.readouterr().err
    data = collect(never_fires, tmp_path / "fires", **options, fire_on_reset=True)
    assert capsys.readouterr().err == ""
    for episode in data.episodes:
        serves = [0, *(np.flatnonzero(np.diff(episode.lives[:-1])) + 1)]
        assert np.flatnonzero(episode.actions == 1).tolist() == serves and len(serves) == 5
        assert not episode.truncated and set(episode.action_probabilities[serves]) == {1}
    assert cli("verify", tmp_path / "fires", "--resimulate=all") == 0
    with pytest.raises(UserError, match="fire_on_reset: True, not False"):
        collect(never_fires, tmp_path / "fires", **options)


def test_a_fire_that_a_sticky_action_swallows_is_pressed_again(tmp_path):
    game = batch_rl.atari_environment(
        "Breakout", screen_size=8, sticky_probability=0.9, max_episode_steps=2000
    )
    data = collect(always(0), tmp_path, game=game, steps=1, num_envs=2, fire_on_reset=True)
    assert all(not episode.truncated and (episode.actions == 1).sum() > 5 for episode in data.episodes)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "an array of numbers"),
        (2, "for each of its 3 states"),
        ([0.0, 1.0, 2.0], "float64 of shape"),
        ([0, 1, 4], "action 4, but this game's are 0 to 3"),
        ([0, -1, 1], "action -1"),
        (np.full((3, 4), 0.3), "For Q-values or logits"),
        (np.full((3, 4), np.nan), "sum to 1"),
        (np.full((3, 18), 1 / 18), r"shape \(3, 4\)"),
        (([0, 1, 2], [-0.1, -0.2, -0.3]), "log-probabilities"),
        (([0, 1, 2], np.eye(4)[[0, 1, 3]]), "above 0"),
    ],
)
def test_a_wrong_answer_is_named(answer, message, options):
    player = PythonPlayer(lambda _: answer, options["game"], False, False)
    with pytest.raises(UserError, match=message):
        player(Namespace(states=np.zeros((3, 4, 8, 8))), Namespace(uniform=np.zeros(3)))


def test_other_runs_and_files_are_left_alone(atari_run, tmp_path, options):
    (tmp_path / "notes.txt").write_text("mine")
    for folder, message in ((atari_run, "another kind of run"), (tmp_path, "not an empty folder")):
        before = digests(folder, "**/*")
        with pytest.raises(UserError, match=message):
            collect(from_pixels, folder, **options)
        assert digests(folder, "**/*") == before


@pytest.mark.slow
def test_it_plays_in_worker_processes_and_never_starts_jax(tmp_path):
    script = (
        "import batch_rl, sys; "
        "data = batch_rl.collect(lambda s: [1] * len(s), sys.argv[1], game='Breakout', steps=1, num_envs=2); "
        "print(data.num_episodes)"
    )
    result = run([sys.executable, "-c", script, tmp_path], env={**os.environ, "JAX_PLATFORMS": "absent"})
    assert result.stdout.splitlines()[-1:] == ["2"], result.stderr
