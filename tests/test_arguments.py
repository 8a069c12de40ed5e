import pytest
from helpers import toy_episode, write_toy

from batch_rl import UserError, atari_environment, make_env, open_dataset


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.batches(gamma=99), "gamma must be"),
        (lambda data: data.batches(gamma=float("nan")), "gamma must be"),
        (lambda data: data.subset("10%", seed=-1), "seed must be"),
        (lambda data: data.sequences(3, seed="1"), "seed must be"),
        (lambda _: atari_environment("Pong", frame_skip=0), "frame_skip must be"),
        (lambda _: atari_environment("Pong", sticky_actions="maybe"), "sticky_actions must be"),
        (lambda data: make_env(data, noop_max=-1), "noop_max must be"),
        (lambda data: make_env(data.runs[0]), "result of open_dataset"),
    ],
)
def test_bad_arguments_are_named(tmp_path, call, message):
    with pytest.raises(UserError, match=message):
        call(open_dataset(write_toy(tmp_path, [toy_episode(0, 3)])))


def test_text_never_passes_as_true():
    chances = [
        atari_environment("Pong", sticky_actions=text).sticky_probability for text in ("false", "True")
    ]
    assert chances == [0, 0.25]
