import pytest

from batch_rl.console.wording import counted, format_bytes, format_duration, format_range


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(None, "?"), (59.6, "1m 00s"), (3599, "59m 59s"), (3900, "1h 05m"), (97_200, "1d 3h")],
)
def test_durations(seconds, text):
    assert format_duration(seconds) == text


@pytest.mark.parametrize(
    ("size", "text"), [(999, "999 B"), (999_600, "1 MB"), (1_234e6, "1.23 GB"), (5e15, "5,000.0 TB")]
)
def test_sizes(size, text):
    assert format_bytes(size) == text


def test_ranges():
    assert [format_range(ends, format_bytes) for ends in ((1e3, 2e6), (1000, 1001))] == [
        "1 kB to 2 MB",
        "1 kB",
    ]


def test_counts():
    assert [counted(number, "run") for number in (0, 1, 1200)] == ["0 runs", "1 run", "1,200 runs"]
