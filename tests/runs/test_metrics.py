import pytest
from helpers import metrics

from batch_rl import open_dataset
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.metrics_file import MetricsLog


def test_metrics_and_tensorboard(atari_run):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    lines, data = metrics(atari_run), open_dataset(atari_run)
    assert lines[-1]["steps"] == data.num_steps
    assert sum(line["updates"] for line in lines) == (data.num_steps - 60) // 4
    for line in lines:
        assert line["train_return"] == data.subset(f"shards:{line['iteration']}").returns.mean()
        parts = ("emulating", "acting", "sampling", "learning", "logging", "evaluating")
        assert sum(line[f"share_{part}"] for part in parts) == pytest.approx(1)
    (path,) = atari_run.glob("events.out.tfevents.*")
    events = LegacyEventFileLoader(str(path)).Load()
    losses = [
        (event.step, v.simple_value) for event in events for v in event.summary.value if v.tag == "loss"
    ]
    assert losses == [(line["iteration"], pytest.approx(line["loss"])) for line in lines]


def test_two_writers_in_one_second_keep_each_others_events(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for iteration in range(2):
        log = MetricsLog(RunFolder(tmp_path), iteration)
        log.add({"iteration": iteration, "loss": iteration + 0.5, "eval_return": None})
        log.close()
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Tags()["scalars"] == ["loss"]
    assert sorted((event.step, event.value) for event in events.Scalars("loss")) == [(0, 0.5), (1, 1.5)]
