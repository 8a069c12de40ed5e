"""Import and export, against a small model of the logger that wrote the 2019 data."""

import gzip
import shutil

import numpy as np
import pytest
from helpers import assert_same_steps, cli, digests, manifest, toy_episode, train_offline, write_toy

from batch_rl import UserError, open_dataset
from batch_rl.storage.npy import npy_header

ROWS = 40
FIELDS = ("observation", "action", "reward", "terminal")
LENGTHS = [10, 20, 1, 38, 9, 90, 5, 12, 7]  # 219 rows: five shards and a partial one.


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wb", compresslevel=1) as file:
        np.save(file, array)


def load(path):
    with gzip.open(path) as file:
        return np.load(file)


def write_2019(folder, lengths=LENGTHS, first_shard=0):
    """A ring buffer, saved when it is one row short of full and at the end. Frames hold (episode, step)."""
    store = {
        "observation": np.full((ROWS, 84, 84), 7, np.uint8),
        "action": np.full(ROWS, 99, np.int32),
        "reward": np.full(ROWS, 5, np.float32),
        "terminal": np.ones(ROWS, np.uint8),
    }

    def checkpoint(index, count):
        for field, values in store.items():
            save(folder / f"replay_logs/$store$_{field}_ckpt.{index}.gz", values)
        save(folder / f"replay_logs/add_count_ckpt.{index}.gz", np.array(count))
        (folder / f"replay_logs/episode_end_indices_ckpt.{index}.gz").write_bytes(b"a pickle, never opened")

    added = first_shard * ROWS
    for number, length in enumerate(lengths):
        for step in range(-3, length):
            frame = np.zeros((84, 84), np.uint8)
            if step >= 0 and (number, step) != (3, 5):  # One real frame is black, and is no padding.
                frame[0, :2] = number + 1, step + 1
            row = (frame, step % 4, step % 3 - 1, step == length - 1) if step >= 0 else (frame, 0, 0, 0)
            for field, value in zip(FIELDS, row, strict=True):
                store[field][added % ROWS] = value
            added += 1
            if added % ROWS == ROWS - 1:
                checkpoint(added // ROWS, added)
    checkpoint(added // ROWS, added % ROWS)
    return folder


def assert_episodes(data, numbers, lengths=LENGTHS):
    assert [len(episode) for episode in data.episodes] == [lengths[number] for number in numbers]
    for episode, number in zip(data.episodes, numbers, strict=True):
        steps = np.arange(len(episode))
        expected = [[0, 0] if (number, step) == (3, 5) else [number + 1, step + 1] for step in steps]
        assert episode.observations[:-1, 0, :2].tolist() == expected
        np.testing.assert_array_equal([episode.actions, episode.rewards], [steps % 4, steps % 3 - 1])


def drop_shards(folder, *numbers):
    for number in numbers:
        for path in folder.glob(f"replay_logs/*.{number}.gz"):
            path.unlink()


def test_a_whole_run(tmp_path, capsys):
    source = write_2019(tmp_path / "Breakout/3")
    before = digests(source, "**/*")
    with pytest.raises(UserError, match=f"batch-rl import {source}"):
        open_dataset(source)
    with pytest.raises(UserError, match="batch-rl import"):
        train_offline(tmp_path / "run", source.parent)
    cli("import", source, tmp_path / "new")
    assert "Misplaced rows put back: 5" in capsys.readouterr().out
    data, record = open_dataset(tmp_path / "new"), manifest(tmp_path / "new")
    assert_episodes(data, range(9))
    assert (data.environment.game, data.environment.rom_md5, record["seed"]) == ("Breakout", None, 3)
    assert [(shard["index"], shard["first_row"]) for shard in record["shards"]] == [
        (0, 0),
        (1, 36),
        (2, 40),
        (4, 93),
        (5, 194),
    ]
    assert data.episodes[0].raw_rewards is None and "final_frame" in record["missing"]
    assert cli("verify", tmp_path / "new") == 0
    assert digests(source, "**/*") == before
    with pytest.raises(UserError, match=r"only 6 of its 50 shards.*'shards:50'"):
        data.subset("expert")


# Episodes end at rows 13, 36, 40, 81, 93, 186, 194, 209 and 219.
@pytest.mark.parametrize(
    ("absent", "kept"), [((3,), [0, 1, 2, 3, 4, 6, 7, 8]), ((0,), [3, 4, 5, 6, 7, 8]), ((0, 1, 3, 5), [4, 6])]
)
def test_episodes_are_never_joined_across_a_gap(tmp_path, absent, kept):
    drop_shards(write_2019(tmp_path / "old"), *absent)
    cli("import", tmp_path / "old/replay_logs", tmp_path / "new", "--game=pong", "--nosticky_actions")
    data = open_dataset(tmp_path / "new")
    assert_episodes(data, kept)
    assert (data.environment.game, data.environment.sticky_probability) == ("Pong", 0)
    with pytest.raises(UserError, match="only some of its shards"):
        data.subset("medium")


@pytest.mark.parametrize(("absent", "kept"), [((), range(9)), ((5,), range(7))])
def test_a_run_without_its_counts_is_known_by_its_stale_tail_or_its_frames(tmp_path, absent, kept):
    drop_shards(old := write_2019(tmp_path / "Pong"), *absent)
    for path in old.glob("replay_logs/add_count*"):
        path.unlink()
    cli("import", old, tmp_path / "new")
    assert_episodes(open_dataset(tmp_path / "new"), kept)


def test_files_of_2019s_length_need_no_other_sign(tmp_path, monkeypatch):
    drop_shards(old := write_2019(tmp_path / "Pong"), 3, 4, 5)
    for path in old.glob("replay_logs/add_count*"):
        path.unlink()
    monkeypatch.setattr("batch_rl.interop._order_2019._TO_MOVE", 10**6)  # Now the frames show nothing.
    with pytest.raises(UserError, match="action 99"):  # The row that shard 0 never had.
        cli("import", old, tmp_path / "new")
    monkeypatch.setattr("batch_rl.interop._order_2019._ROWS_IN_2019", ROWS)
    cli("import", old, tmp_path / "new")
    assert_episodes(open_dataset(tmp_path / "new"), range(5))


def test_2019s_length_and_counts_outweigh_shards_that_happen_to_begin_episodes(tmp_path, monkeypatch):
    drop_shards(old := write_2019(tmp_path / "Pong"), 2, 3, 4, 5)
    monkeypatch.setattr("batch_rl.interop._order_2019._TO_MOVE", 10**6)
    monkeypatch.setattr("batch_rl.interop._order_2019._ROWS_IN_2019", ROWS)
    cli("import", old, tmp_path / "new")
    assert_episodes(open_dataset(tmp_path / "new"), range(3))


def test_a_run_whose_files_were_cut_short_is_not_joined(tmp_path):
    old = write_2019(tmp_path / "Pong")
    for path in old.glob("replay_logs/$store$*"):
        save(path, load(path)[:36])
    drop_shards(old, 5)
    cli("import", old, tmp_path / "new")
    assert_episodes(open_dataset(tmp_path / "new"), [0, 1, 4, 6])


def test_the_game_comes_only_from_its_place_in_the_path(tmp_path):
    with pytest.raises(UserError, match="--game=Breakout"):
        cli("import", write_2019(tmp_path / "phoenix/mine"), tmp_path / "new")
    with pytest.raises(UserError, match="the path says Breakout"):
        cli("import", write_2019(tmp_path / "Breakout/1"), tmp_path / "new", "--game=Pong")


def test_an_id_in_the_path_says_how_the_game_was_played(tmp_path):
    write_2019(tmp_path / "SpaceInvadersDeterministic-v4/1")
    cli("import", tmp_path / "SpaceInvadersDeterministic-v4/1", tmp_path / "new")
    spec = open_dataset(tmp_path / "new").environment
    assert (spec.game, spec.frame_skip, spec.sticky_probability) == ("SpaceInvaders", 3, 0)


def test_a_bare_copy_of_our_own_replay_logs(full_size_run, tmp_path):
    shutil.copytree(full_size_run / "replay_logs", tmp_path / "Breakout/1/replay_logs")
    cli("import", tmp_path / "Breakout/1", tmp_path / "new")
    assert_same_steps(open_dataset(tmp_path / "new"), open_dataset(full_size_run), final_frames=False)


def test_d4rl_folders_have_no_counts_and_still_lose_their_stale_tail(tmp_path):
    lengths = [5, 6, 30, 8]  # 61 rows: shard 49, and 21 rows of shard 50.
    old = write_2019(tmp_path / "old", lengths, first_shard=49)
    for number in (49, 50):
        (tmp_path / f"Pong/1/{number}").mkdir(parents=True)
        for field in FIELDS:
            shutil.copy(
                old / f"replay_logs/$store$_{field}_ckpt.{number}.gz",
                tmp_path / f"Pong/1/{number}/{field}.gz",
            )
    with pytest.raises(UserError, match="batch-rl import"):
        open_dataset(tmp_path / "Pong/1")
    cli("import", tmp_path / "Pong/1", tmp_path / "new")
    # The model's never-written row is a terminal, which marks where episode 0 begins.
    assert_episodes(open_dataset(tmp_path / "new"), range(4), lengths)
    assert [shard["index"] for shard in manifest(tmp_path / "new")["shards"]] == [49, 50]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (
            lambda logs: (logs / "$store$_action_ckpt.2.gz").write_bytes(
                gzip.compress(npy_header((10**12,), "i4"))
            ),
            "claims the shape",
        ),
        (
            lambda logs: (logs / "$store$_observation_ckpt.2.gz").write_bytes(
                gzip.compress(npy_header((40, 10**6, 84), "u1"))
            ),
            "claims the shape",
        ),
        (
            lambda logs: (logs / "$store$_observation_ckpt.4.gz").write_bytes(
                (logs / "$store$_observation_ckpt.4.gz").read_bytes()[:-20]
            ),
            r"ckpt\.4\.gz is damaged",
        ),
        (lambda logs: (logs / "$store$_reward_ckpt.1.gz").unlink(), r"reward_ckpt\.1\.gz is missing"),
        (
            lambda logs: save(logs / "$store$_action_ckpt.1.gz", np.full(ROWS, 17, np.int32)),
            "action 17, which Breakout lacks",
        ),
        (lambda logs: save(logs / "add_count_ckpt.1.gz", np.array(55)), "fit neither a log"),
    ],
)
def test_a_bad_source_leaves_nothing_behind(tmp_path, harm, message):
    harm(write_2019(tmp_path / "Breakout") / "replay_logs")
    with pytest.raises(UserError, match=message):
        cli("import", tmp_path / "Breakout", tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["Breakout"]


def test_an_export_by_hand(tmp_path):
    write_toy(tmp_path / "run", [toy_episode(0, 5), toy_episode(1, 6, truncated=True)], shard_steps=1)
    cli("export", tmp_path / "run", tmp_path / "out", "--format=dqn_replay", "--shard_rows=10")

    def read(name):
        return [load(tmp_path / f"out/replay_logs/{name}_ckpt.{index}.gz") for index in (0, 1)]

    assert [f[:, 1].tolist() for f in read("$store$_observation")] == [
        [0, 0, 0, 1, 2, 3, 4, 5, 0, 0],
        [0, 1, 2, 3, 4, 5, 6, 5, 0, 0],
    ]
    assert [np.flatnonzero(t).tolist() for t in read("$store$_terminal")] == [[7], [6, 7]]
    assert read("add_count") == [10, 7]
    assert [r.tolist() for r in read("invalid_range")] == [[9, 0, 1, 2, 3], [6, 7, 8, 9, 0]]
    assert len(list((tmp_path / "out/replay_logs").iterdir())) == 12


@pytest.mark.parametrize("layout", ["dqn_replay", "d4rl_atari"])
@pytest.mark.parametrize("shard_rows", [2, 7, 16, 17, 19, 32, 33, 1000])
def test_import_of_an_export_gives_the_same_steps(tmp_path, layout, shard_rows):
    run = write_toy(
        tmp_path / "run", [toy_episode(i, length) for i, length in enumerate([5, 1, 13, 2])]
    )  # 33 rows.
    cli("export", run, tmp_path / "out", f"--format={layout}", f"--shard_rows={shard_rows}")
    cli("import", tmp_path / "out", tmp_path / "back")
    assert_same_steps(open_dataset(tmp_path / "back"), open_dataset(run), final_frames=False)


def test_a_subset_of_each_run_of_a_game(full_size_run, tmp_path):
    shutil.copytree(full_size_run, tmp_path / "Breakout/2")
    cli(
        "export",
        tmp_path / "Breakout",
        tmp_path / "out",
        "--format=d4rl_atari",
        "--subset=shards:1",
        "--shard_rows=500",
    )
    assert load(tmp_path / "out/2/1/observation.gz").shape == (500, 84, 84)
    with pytest.raises(UserError, match="sticky actions were on"):
        cli("import", tmp_path / "out/2", tmp_path / "back", "--nosticky_actions")
    cli("import", tmp_path / "out/2", tmp_path / "back", "--sticky_actions")
    assert_same_steps(
        open_dataset(tmp_path / "back"), open_dataset(full_size_run).subset("shards:1"), final_frames=False
    )


def test_a_destination_is_never_overwritten_or_inside_the_source(tmp_path):
    run = write_toy(tmp_path / "run", [toy_episode(0, 5)])
    with pytest.raises(UserError, match="not an empty folder"):
        cli("export", run, tmp_path, "--format=dqn_replay")
    with pytest.raises(UserError, match="inside the source"):
        cli("export", run, run / "out", "--format=dqn_replay")


def write_snapshots(folder, lengths, saved_after, rows=100):
    """Dopamine's own checkpoints: the whole of one ring buffer, saved after each of the given episodes."""
    store = {"observation": np.zeros((rows, 84, 84), np.uint8), "action": np.zeros(rows, np.int32)}
    store |= {"reward": np.zeros(rows, np.float32), "terminal": np.zeros(rows, np.uint8)}
    added = 0
    for number, length in enumerate(lengths):
        for step in range(-3, length):
            frame = np.zeros((84, 84), np.uint8)
            if step >= 0 and (number, step) != (3, 5):
                frame[0, :2] = number + 1, step + 1
            row = (frame, step % 4, step % 3 - 1, step == length - 1) if step >= 0 else (frame, 0, 0, 0)
            for field, value in zip(FIELDS, row, strict=True):
                store[field][added % rows] = value
            added += 1
        if number in saved_after:
            suffix = saved_after.index(number)
            for field, values in store.items():
                save(folder / f"$store$_{field}_ckpt.{suffix}.gz", values)
            save(folder / f"add_count_ckpt.{suffix}.gz", np.array(added))
    return folder


@pytest.mark.parametrize(
    ("lengths", "saved_after", "kept"),
    [
        ([10, 20, 15], [1, 2], range(3)),
        ([27] * 9, [1, 3, 4, 6, 8], range(9)),  # The buffer wraps twice.
        ([27] * 9, [1, 8], [0, 1, 6, 7, 8]),  # It lost episodes 2 to 4, and the start of 5, between the two.
        ([27] * 9, [8], [6, 7, 8]),
    ],
)
def test_snapshots_of_one_buffer_give_each_episode_once(tmp_path, lengths, saved_after, kept, capsys):
    cli(
        "import",
        write_snapshots(tmp_path / "Pong/1/replay_logs", lengths, saved_after),
        tmp_path / "new",
        "--game=Pong",
    )
    assert "snapshots of one buffer" in capsys.readouterr().out
    assert_episodes(open_dataset(tmp_path / "new"), kept, lengths)
    assert cli("verify", tmp_path / "new") == 0


def test_snapshots_of_two_runs_are_refused(tmp_path):
    write_snapshots(tmp_path / "Pong", [10, 20, 15], [1, 2])
    write_snapshots(tmp_path / "Pong", [12, 18], [1])
    with pytest.raises(UserError, match="disagree where they overlap"):
        cli("import", tmp_path / "Pong", tmp_path / "new")


def test_sgis_layout(tmp_path):
    old = write_2019(tmp_path / "old")
    (tmp_path / "Pong").mkdir()
    for number in (1, 2):
        for field in FIELDS:
            shutil.copy(
                old / f"replay_logs/$store$_{field}_ckpt.{number}.gz", tmp_path / f"Pong/{field}_{number}.gz"
            )
    cli("import", tmp_path / "Pong", tmp_path / "new")
    assert_episodes(open_dataset(tmp_path / "new"), [3, 4])


def test_a_d4rl_export_lands_in_the_folder_that_d4rl_atari_reads(tmp_path):
    run = write_toy(tmp_path / "run", [toy_episode(i, 7, [i] * 7) for i in range(100)])
    for subset, folder in [("expert", "50"), ("medium", "10"), ("mixed", "1")]:
        cli("export", run, tmp_path / subset, "--format=d4rl_atari", f"--subset={subset}", "--shard_rows=20")
        assert [path.parent.name for path in (tmp_path / subset).glob("*/action.gz")] == [folder]
        cli("import", tmp_path / subset, tmp_path / f"{subset} again")
        again = open_dataset(tmp_path / f"{subset} again")
        assert_same_steps(again, open_dataset(run).subset(subset), final_frames=False)
    drop_shards(write_2019(tmp_path / "Pong/1", [7] * 20), 0, 1, 2, 4, 5)
    cli("import", tmp_path / "Pong/1", tmp_path / "imported")
    cli("export", tmp_path / "imported", tmp_path / "out", "--format=d4rl_atari", f"--shard_rows={ROWS}")
    assert [path.parent.name for path in (tmp_path / "out").glob("*/action.gz")] == ["3"]


def test_small_shards_get_a_note_on_decision_transformer(tmp_path, capsys):
    run = write_toy(tmp_path / "run", [toy_episode(0, 100_000)])
    for rows in (99_999, 100_000):
        cli("export", run, tmp_path / str(rows), "--format=dqn_replay", f"--shard_rows={rows}")
        assert ("Decision Transformer cannot read" in capsys.readouterr().out) == (rows < 100_000)


@pytest.mark.parametrize("layout", ["dqn_replay", "d4rl_atari", "compact"])
def test_an_export_inside_a_games_folder_changes_nothing_that_it_reads_as(tiny_run, tmp_path, layout):
    run = shutil.copytree(tiny_run, tmp_path / "1")
    cli("export", run, tmp_path / "exported", f"--format={layout}")
    assert_same_steps(open_dataset(tmp_path), open_dataset(run))


@pytest.mark.parametrize(("game", "changed"), [("MsPacman", True), ("Breakout", False)])
def test_2019_data_of_a_game_whose_rom_changed_gets_a_warning(tmp_path, game, changed, capsys):
    cli("import", write_2019(tmp_path / game), tmp_path / "new")
    assert (f"The ROM of {game} has changed" in capsys.readouterr().out) == changed
    train_offline("", tmp_path / "new", "--dry_run")
    assert (f"The ROM of {game} has changed" in capsys.readouterr().out) == changed
