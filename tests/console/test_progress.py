import threading
import types

import pytest

from batch_rl.console.progress import ProgressBar, advance, expect_steps, progress, tracked


@pytest.fixture
def shown(monkeypatch):
    calls = []
    monkeypatch.setattr(ProgressBar, "show", lambda _, share, text: calls.append((share, text)))
    return calls


def test_nested_loops_share_one_bar(shown):
    with ProgressBar():
        for run in tracked("ab", "runs"):
            for _ in tracked("xy", "shards"):
                progress(0.5, run)
        progress(0.5, "after")
    assert [share for share, text in shown if text in "ab"] == [0.125, 0.375, 0.625, 0.875]
    assert [share for share, text in shown if text == "shards"] == [0, 0.25, 0.5, 0.75]
    assert shown[-1] == (0.5, "after")


def test_steps_add_up_and_only_those_that_took_time_say_how_long_is_left(shown, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("batch_rl.console.progress.time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    with ProgressBar():
        expect_steps(4000)
        advance(1000, skipped=True)
        clock[0] = 30
        advance(2000)
    assert shown == [(0.25, "1,000 of 4,000 steps"), (0.75, "3,000 of 4,000 steps, 0m 15s left")]


def test_nothing_is_shown_outside_a_bar_or_from_another_thread(shown):
    with ProgressBar():
        thread = threading.Thread(target=progress, args=(0.5, "thread"))
        thread.start()
        thread.join()
    assert list(tracked([1, 2], "loop")) == [1, 2]
    advance(1)
    assert shown == []
