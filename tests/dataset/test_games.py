"""Many games as one dataset. Each toy frame holds its game, its episode and its step."""

import pickle

import numpy as np
import pytest
from helpers import toy_episode, write_games, write_toy

from batch_rl import DatasetWriter, UserError, atari_environment, make_env, open_dataset, open_games
from batch_rl.dataset.games import game_index
from batch_rl.storage.shard import Shard

ALE_IDS = {"Breakout": [0, 1, 3, 4], "MsPacman": [0, 2, 3, 4, 5, 6, 7, 8, 9], "Pong": list(range(18))}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_games(tmp_path_factory.mktemp("games"))


def seen(batch):
    """The game, episode and step of each state."""
    return {tuple(state) for state in batch.state[:, 0, :3, -1].tolist()}


def test_opening_reads_no_shard(root, monkeypatch):
    monkeypatch.delattr(Shard, "read_sidecar")
    games = open_games(root)
    assert (games.names, games.num_steps, games.num_episodes, games.num_actions) == ([*ALE_IDS], 300, 30, 18)


def test_batches_cover_every_step_with_ales_actions(root):
    games = open_games(root, cache_gb=1.3e-5)
    batch = next(games.batches(2500, seed=0, n_step=2, gamma=0.5))
    game, episode, step = batch.state[:, 0, :3, -1].T
    assert len(seen(batch)) == games.num_steps and (batch.game == game).all()
    assert batch.action.tolist() == [
        ALE_IDS[games.names[g]][(e + t) % 4] for g, e, t in zip(game, episode, step, strict=True)
    ]
    assert (batch.next_state[:, 0, 2, -1] == np.minimum(step + 2, 10)).all() and (
        batch.terminal == (step >= 8)
    ).all()
    assert (batch.reward == np.where(step == 9, 1, 1.5)).all()
    assert game_index(games).shards.open.cache_info().currsize < 16  # That many shards were read.


def test_sequences_stay_in_their_episode(root, each_build):
    games = open_games(root, "pong, ms_pacman")
    batch = next(games.sequences(4, 200, seed=0))
    game, episode, step = batch.state[:, 0, 0, :3, -1].T
    assert games.names == ["Pong", "MsPacman"] and (batch.game == 2 - game).all()
    assert (batch.mask.sum(axis=1) == np.minimum(4, 10 - step)).all() and not batch.action[~batch.mask].any()
    np.testing.assert_array_equal(batch.raw_reward, batch.mask)
    second = batch.mask[:, 1] & (game == 1)
    assert (batch.action[second, 1] == np.take(ALE_IDS["MsPacman"], (episode + step + 1)[second] % 4)).all()


@pytest.mark.parametrize(
    ("weights", "shares"),
    [
        ("size", [0.2, 0.2, 0.6]),
        ("equal", [1 / 3] * 3),
        ({"pong": 0, "Breakout": 3, "MsPacman": 1}, [0.75, 0.25, 0]),
    ],
)
def test_games_are_drawn_by_their_weights(root, weights, shares):
    batch = next(open_games(root).batches(3000, seed=1, weights=weights))
    np.testing.assert_allclose(np.bincount(batch.game, minlength=3) / 3000, shares, atol=0.03)


@pytest.mark.parametrize("spec", ["30%", "paper:0.002%", "shards:1+last:10%"])
def test_a_subset_is_that_of_each_game(root, spec, monkeypatch):
    # Only "paper:" cuts the episodes of such tiny runs.
    monkeypatch.setattr("batch_rl.dataset.reader.check_share", lambda *_: None)
    games = pickle.loads(pickle.dumps(open_games(root).subset(spec, seed=4)))
    each = [open_dataset(root / name).subset(spec, seed=4) for name in games.names]
    assert seen(next(games.batches(2000, seed=0))) == set().union(
        *(seen(next(d.batches(1000, seed=0))) for d in each)
    )
    assert [games[name].num_steps for name in games] == [data.num_steps for data in each]
    assert games.subset("last:50%").num_steps == sum(data.subset("last:50%").num_steps for data in each)


def test_a_model_of_many_games_can_be_evaluated_with_ales_actions(full_size_run):
    games = open_games(full_size_run.parents[1])
    own, full = (
        make_env(games["Breakout"], full_action_space=flag, sticky_actions=False) for flag in (False, True)
    )
    own.reset(seed=0), full.reset(seed=0)
    assert (own.action_space.n, full.action_space.n) == (4, 18)
    np.testing.assert_array_equal([own.step(3)[0] for _ in range(9)], [full.step(4)[0] for _ in range(9)])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda root: open_games(root, ["Pnog"]), "no game called 'Pnog'. Did you mean Pong"),
        (lambda root: open_games(root, []), "games is empty"),
        (lambda root: open_games(root).batches(weights={"Pong": 1}), "has none for Breakout, MsPacman"),
        (lambda root: open_games(root).batches(weights=[1, -1, 1]), "at least 0 for each of the 3 games"),
        (lambda root: open_games(root).sequences(3, weights="uniform"), "'size', 'equal'"),
        (lambda root: open_games(root).subset("shards:3"), "Breakout: There is no shard 3"),
        (lambda root: open_games(root).subset("paper:1%"), "Breakout: The subset 'paper:1%' would be 100%"),
    ],
)
def test_mistakes_are_named(root, mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(root)


def test_games_that_cannot_share_a_batch_are_refused(full_size_run, tmp_path):
    write_games(tmp_path)
    (tmp_path / "Breakout").rename(tmp_path / ".hidden")
    (tmp_path / "Breakout").symlink_to(full_size_run.parent)
    with pytest.raises(UserError, match=r"frames: \(84, 84\), not \(4, 4\)"):
        open_games(tmp_path)
    write_toy(tmp_path / "toy/1", [toy_episode(0, 3)])
    with pytest.raises(UserError, match="no Atari game"):
        open_games(tmp_path, ["Pong", "toy"])
    assert open_games(tmp_path, ["Pong"]).names == ["Pong"]


def test_one_games_runs_may_have_different_action_sets(tmp_path):
    for full in (False, True):
        with DatasetWriter(
            tmp_path / str(full), atari_environment("Pong", screen_size=4, full_action_space=full)
        ) as writer:
            writer.add_episode(np.zeros((2, 4, 4), np.uint8), [2], [0])
    games = open_games(tmp_path).subset("first:50%")
    assert (len(games), set(next(games.batches(50, seed=0)).action)) == (1, {2, 3})
    with pytest.raises(UserError, match=r"different action sets.*open_dataset\("):
        games["Pong"]


@pytest.mark.parametrize("allow_mixed", [False, True])
def test_games_with_different_actions_are_sent_to_open_games_and_not_to_allow_mixed(root, allow_mixed):
    with pytest.raises(
        UserError, match=r"Breakout has NOOP FIRE RIGHT LEFT.*use batch_rl\.open_games"
    ) as error:
        open_dataset(root, allow_mixed=allow_mixed)
    assert "allow_mixed" not in str(error.value)


def test_a_batch_from_more_shards_than_the_cache_holds_opens_each_once(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(
        "batch_rl.sampling.shards.Shard", lambda *place: opened.append(place) or Shard(*place)
    )
    games = open_games(write_games(tmp_path), cache_gb=1e-9)
    next(games.sequences(3, 100, seed=0))
    places = [(folder, info.index) for folder, _, info in opened]
    assert len(places) == len(set(places)) > 1
