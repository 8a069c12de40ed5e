"""Import of shards that have the 2019 file names, but that other scripts saved."""

import gzip

import numpy as np
import pytest
from helpers import cli

from batch_rl import UserError, open_dataset
from batch_rl.interop.import_2019 import import_run

EQUAL = [[25, 27, 29]] * 3  # 90 rows in each shard.
UNEQUAL = [[25, 27, 29], [30, 20, 40], [31, 31, 31]]
NAMES = {
    "dopamine": "replay_logs/{store}{field}_ckpt.{k}.gz",
    "d4rl": "{k}/{field}.gz",
    "sgi": "{field}_{k}.gz",
}


def rows_of(lengths, first=0):
    """Padded episodes, numbered from `first`. Each frame is noise, but for its (episode, step) in two pixels."""
    steps = np.concatenate([np.arange(-3, length) for length in lengths])
    episodes = np.repeat(first + np.arange(len(lengths)), np.add(lengths, 3))
    frames = np.zeros((len(steps), 84, 84), np.uint8)
    frames[:, 1] = np.random.default_rng(first).integers(256, size=(len(steps), 84))
    frames[:, 0, 0], frames[:, 0, 1] = episodes, steps
    frames[steps < 0] = 0
    real = np.maximum(steps, 0)
    return {
        "observation": frames,
        "action": (real % 4).astype(np.int32),
        "reward": (real % 2).astype(np.float32),
        "terminal": np.append(np.diff(episodes), 1).astype(np.uint8),
    }


def cut(rows, start, stop):
    return {field: values[start:stop] for field, values in rows.items()}


def separate(lengths):
    return [rows_of(own, 3 * k) for k, own in enumerate(lengths)]


def imported(tmp_path, shards, counts=None, names="dopamine", first=0):
    """Saves and imports the shards. Returns the episodes' numbers and lengths, having checked that none is spliced."""
    for k, rows in enumerate(shards):
        for field, values in (rows | ({"add_count": np.array(counts[k])} if counts else {})).items():
            store = "" if field == "add_count" else "$store$_"
            path = tmp_path / "Breakout/1" / NAMES[names].format(store=store, field=field, k=first + k)
            path.parent.mkdir(parents=True, exist_ok=True)
            with gzip.open(path, "wb", compresslevel=1) as file:
                np.save(file, values)
    import_run(tmp_path / "Breakout/1", tmp_path / "new", None, None)
    found = {}
    for episode in open_dataset(tmp_path / "new").episodes:
        number, steps = int(episode.observations[0, 0, 0]), np.arange(len(episode))
        assert episode.observations[:-1, 0, :2].tolist() == [[number, step] for step in steps]
        assert number not in found and episode.actions.tolist() == (steps % 4).tolist()
        found[number] = len(episode)
    return found


def expected(lengths, numbers=range(9)):
    return {number: np.ravel(lengths)[number] for number in numbers}


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        (EQUAL, {}),
        (UNEQUAL, {}),
        (EQUAL, {"names": "d4rl", "first": 48}),
        (EQUAL, {"names": "sgi", "first": 1}),
        (EQUAL, {"counts": [90, 90, 90]}),
        (EQUAL, {"counts": [90, 180, 270]}),
        (UNEQUAL, {"counts": [90, 189, 291]}),
        (EQUAL, {"counts": [89, 179, 269]}),  # As the 2019 logger counts.
        (EQUAL, {"counts": [81, 162, 243]}),  # Of steps.
        (EQUAL, {"counts": [1090, 1180, 1270]}),
    ],
)
def test_shards_of_whole_episodes_give_them_all(tmp_path, lengths, options):
    assert imported(tmp_path, separate(lengths), **options) == expected(lengths)


@pytest.mark.parametrize("counts", [None, [80, 80, 80], [80, 160, 240], [79, 159, 239], [90, 189, 291]])
def test_shards_cut_to_their_first_rows_are_not_joined(tmp_path, counts):
    shards = [cut(rows, 0, 80) for rows in separate(UNEQUAL)]
    assert imported(tmp_path, shards, counts) == expected(UNEQUAL, [0, 1, 3, 4, 6, 7])


@pytest.mark.parametrize("counts", [None, [70, 70, 70], [70, 140, 210], [999_999, 1_999_999, 2_999_999]])
def test_nor_are_shards_that_begin_and_end_within_episodes(tmp_path, counts):
    shards = [cut(rows, 10, 80) for rows in separate(UNEQUAL)]
    assert imported(tmp_path, shards, counts) == expected(UNEQUAL, [1, 4, 7])


@pytest.mark.parametrize(
    ("counts", "kept"),
    [([100, 200, 291], range(9)), (None, [0, 1, 2, 4, 5, 7, 8]), ([100, 100, 91], [0, 1, 2, 4, 5, 7, 8])],
)
def test_one_stream_is_joined_only_if_its_counts_show_it(tmp_path, counts, kept):
    stream = rows_of(np.ravel(UNEQUAL))  # Episodes 3 and 6 cross rows 100 and 200.
    shards = [cut(stream, start, start + 100) for start in (0, 100, 200)]
    assert imported(tmp_path, shards, counts) == expected(UNEQUAL, kept)


@pytest.mark.parametrize("counts", [None, [110, 110, 71]])
def test_or_if_its_stale_tail_does(tmp_path, counts):
    stream = rows_of(np.ravel(UNEQUAL))
    last = {field: np.concatenate([values[220:], values[181:220]]) for field, values in stream.items()}
    assert imported(tmp_path, [cut(stream, 0, 110), cut(stream, 110, 220), last], counts) == expected(UNEQUAL)


def test_a_buffer_that_was_not_full_keeps_its_first_episode(tmp_path):
    rows = {field: np.concatenate([values, 0 * values]) for field, values in rows_of(EQUAL[0]).items()}
    assert imported(tmp_path, [rows], [90], first=7) == expected(EQUAL, range(3))


def test_a_wrapped_buffer_that_may_be_out_of_order_is_refused(tmp_path):
    rows = {field: np.roll(values[-100:], 91, 0) for field, values in rows_of(np.ravel(UNEQUAL)).items()}
    with pytest.raises(UserError, match="are 280, in files of 100 rows"):
        imported(tmp_path, [rows], [280])


def test_axes_of_length_one_and_other_types_of_number_are_read(tmp_path):
    rows = {field: values[..., None] for field, values in rows_of(EQUAL[0]).items()}
    rows |= {"action": rows["action"].astype(np.float32), "terminal": rows["terminal"].astype(bool)}
    assert imported(tmp_path, [rows], [[90]]) == expected(EQUAL, range(3))


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        (
            "observation",
            np.ones((90, 64, 64), np.uint8),
            r"uint8 observations of shape \(64, 64\).*DatasetWriter",
        ),
        ("observation", np.ones((90, 4, 1)), r"float64 observations of shape \(4, 1\)"),
        ("observation", np.ones((91, 84, 84), np.uint8), "91 observations, 90 actions"),
        ("observation", np.ones((90, 84, 84), np.uint8), "needs 3 blank frames before each episode"),
        ("action", np.ones((90, 6), np.float32), r"float32 values of shape \(6,\) in each row"),
        ("action", np.full(90, 5), "Breakout lacks: its actions are 0-3.*another game"),
        ("action", np.full(90, 0.5), "action 0.5.*No Atari game"),
        ("reward", np.full(90, 4.0), "not clipped.*DatasetWriter"),
    ],
)
def test_healthy_shards_of_another_kind_are_called_what_they_are(tmp_path, field, values, message):
    with pytest.raises(UserError, match=message) as error:
        imported(tmp_path, [rows_of(EQUAL[0]) | {field: values}])
    assert "damaged" not in str(error.value) and not (tmp_path / "new").exists()


def test_the_summary_says_that_nothing_was_joined(tmp_path, capsys):
    imported(tmp_path, [cut(rows, 0, 80) for rows in separate(EQUAL)])
    cli("import", tmp_path / "Breakout/1", tmp_path / "again")
    summary = capsys.readouterr().out
    assert "separate shards" in summary and "joined across shards: 0" in summary
    assert "incomplete episodes dropped: 66" in summary  # Each shard's third episode begins at row 58.
    assert cli("verify", tmp_path / "again") == 0


def test_shard_numbers_past_the_limit_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"limit of 1,000,000\. Number its shards from 0"):
        imported(tmp_path, [rows_of([5])], first=5_000_000)
