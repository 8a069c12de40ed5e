"""Replay on the device gives the batches that the host gives."""

import jax
import numpy as np
import pytest
from helpers import BRIEF, SMALL_ATARI, Stage, assert_same_weights, digests, slow, train, train_offline
from hypothesis import given, settings
from hypothesis import strategies as st
from torsos import STRIDED

from batch_rl import custom_environment, open_dataset
from batch_rl.agents.settings import Agent
from batch_rl.dataset.reader import take_subset
from batch_rl.frames import tiles
from batch_rl.frames.tiles import Cut
from batch_rl.replay import device
from batch_rl.replay.fixed import FixedReplay
from batch_rl.replay.prioritized import PrioritizedReplay
from batch_rl.replay.uniform import UniformReplay
from batch_rl.storage.episode import EpisodeLog
from batch_rl.system.signals import StopFlag

SPEC = custom_environment("toy", (13, 30), 9, stack_size=3)  # Six tiles, most of them cut off.
ACCELERATOR = "Runner.compute_path=accelerator"
STREAMING = "Runner.device_replay_gb=0"
look_up = jax.jit(lambda lookup, ids: lookup(ids))


def with_frames(draw):
    batch = draw.gather.result()
    return batch._replace(frames=np.asarray(look_up(draw.lookup(), batch.frames))) if draw.lookup else batch


def sprite(rng):
    frame = np.zeros(SPEC.observation_shape, np.uint8)
    frame[rng.integers(13), rng.integers(30)] = rng.integers(256)
    return frame


def noise(rng):
    return rng.integers(256, size=SPEC.observation_shape, dtype=np.uint8)


def compare(kind, agent, emulators, ticks, *, budget=1e9, frame=sprite, draw_chance=0.3, loads_at=0):
    """Plays into two replays, one of them on the device. Returns, per draw, whether it was made there."""
    rng, replays = np.random.default_rng(0), [kind(agent, emulators) for _ in range(2)]
    first = [EpisodeLog(SPEC, frame(rng), emulator=e) for e in range(emulators)]
    stages, where, waiting = [Stage(replay, first) for replay in replays], [], None
    for tick in range(ticks):
        if tick == loads_at:  # As when a run resumes.
            replays[1].catch_up()
            replays[1].load(budget, StopFlag())
        if tick >= loads_at and replays[0].span and rng.random() < draw_chance:
            draws = [replay.draw(np.random.default_rng(tick), 2) for replay in replays]
            where.append(bool(draws[1].lookup))
            # As in training, a draw is used only after the next one has been made.
            if waiting:
                np.testing.assert_equal(*map(with_frames, waiting))
                np.testing.assert_equal(*(draw.importance for draw in waiting))
                losses = [rng.random(2 * agent.batch_size, np.float32)]
                for replay, draw in zip(replays, waiting, strict=True):
                    replay.take_losses(draw, losses)
            waiting = draws
        for episode in stages[0].playing:
            end = rng.random()
            episode.add_step(
                int(rng.integers(9)), rng.normal(), frame(rng), ended=end < 0.06, truncated=end < 0.02
            )
        lost_lives = [tick % emulators] if rng.random() < 0.2 else []
        begun = [EpisodeLog(SPEC, frame(rng), emulator=e.emulator) for e in stages[0].playing if e.ended]
        for stage in stages:
            stage.end_tick(begun, lost_lives)
    return where


@pytest.fixture
def small_rings(monkeypatch):
    """They wrap and grow within a few steps."""
    monkeypatch.setattr(tiles, "TABLE_TILES", 48)
    for name, value in (
        ("_FIRST_TILES", 64),
        ("_PAGE_TILES", 8),
        ("_PAGE_FRAMES", 4),
        ("_STEPS_AT_ONCE", 16),
    ):
        monkeypatch.setattr(device, name, value)


@settings(max_examples=12)
@given(
    kind=st.sampled_from([UniformReplay, PrioritizedReplay]),
    emulators=st.integers(1, 3),
    window=st.sampled_from([6, 20, 70]),
    horizon=st.integers(1, 4),
    first=st.sampled_from([None, 1, 5]),
    draw_chance=st.sampled_from([0.05, 0.5]),
    loads_at=st.sampled_from([0, 45]),
)
def test_online_batches_are_the_hosts(
    each_build, small_rings, kind, emulators, window, horizon, first, draw_chance, loads_at
):
    horizons = {"update_horizon": horizon, "first_update_horizon": first, "horizon_decay_period": 200}
    agent = Agent(replay_capacity=window * emulators, gamma=0.9, batch_size=4, **horizons)
    where = compare(kind, agent, emulators, 250 + loads_at, draw_chance=draw_chance, loads_at=loads_at)
    assert len(where) > 5 and all(where)


def test_a_ring_stops_growing_once_it_holds_the_window(small_rings):
    assert all(compare(UniformReplay, Agent(replay_capacity=10, batch_size=4), 1, 900, budget=90_000))


@pytest.mark.parametrize(
    ("options", "reason"), [({"budget": 90_000}, "room for 9e-05 GB"), ({"frame": noise}, "do not repeat")]
)
def test_a_replay_falls_back_to_streaming_in_mid_run_and_says_so(small_rings, capsys, options, reason):
    where = compare(
        UniformReplay, Agent(replay_capacity=2000, batch_size=4), 2, 600, **options, draw_chance=0.1
    )
    assert where[0] and not where[-1]
    assert capsys.readouterr().out.count(reason) == 1


def test_counts_that_pass_32_bits_still_find_their_frames():
    ring, first = device.DeviceRing((12, 12), 1, 1e9), 2**32 - 2
    ring.frames = ring.tiles = first
    ids = ((first + np.arange(5)) % 2**32).astype(np.uint32)
    ring.append(Cut(ids[:, None], np.repeat(np.uint8([[1], [2], [3], [4], [5]]), 144, axis=1)), first, first)
    assert look_up(ring.lookup(), ids)[:, 0, 0].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("subset", "horizon"), [("all", 1), ("paper:0.01%", 3), ("top:50%", 1)])
def test_offline_batches_are_the_hosts(full_size_run, subset, horizon):
    agent = Agent(update_horizon=horizon, batch_size=500)
    data = take_subset(open_dataset(full_size_run), subset, 0, check_names=False)
    replays = [FixedReplay(agent, data) for _ in range(2)]
    replays[1].load(1e9, StopFlag())
    draws = [replay.draw(np.random.default_rng(0), 2) for replay in replays]
    assert draws[1].lookup and draws[1].gather.result().frames.ndim == 2
    np.testing.assert_equal(*map(with_frames, draws))


@pytest.mark.parametrize(
    ("run", "reason"), [("full_size_run", "there is room for"), ("tiny_run", "not images")]
)
def test_offline_data_that_cannot_go_to_the_device_is_streamed_with_a_note(run, reason, request, capsys):
    replay = FixedReplay(Agent(), open_dataset(request.getfixturevalue(run)))
    replay.load(1000, StopFlag())
    assert reason in capsys.readouterr().out and not replay.draw(np.random.default_rng(0), 1).lookup


@pytest.mark.parametrize(
    "options", [slow(()), slow(("Runner.num_envs=8", "Agent.replay_scheme=prioritized"))]
)
def test_a_resumed_run_on_the_device_equals_a_streamed_one(tmp_path, options, capsys):
    short = ("Runner.max_steps_per_episode=35", "Runner.training_steps=100", "Agent.replay_capacity=160")
    options = (*SMALL_ATARI, *STRIDED, *short, *options, ACCELERATOR)
    streamed = train(tmp_path / "streamed", *options, STREAMING)
    for iterations in (2, 3):
        train(tmp_path / "device", *options, f"Runner.num_iterations={iterations}")
    assert "streamed to the device" not in capsys.readouterr().out
    assert digests(streamed) == digests(tmp_path / "device")
    assert_same_weights(streamed, tmp_path / "device")


@pytest.mark.slow
def test_offline_training_is_the_same_wherever_the_frames_are(atari_run, tmp_path):
    places = [(), (STREAMING,), (STREAMING, "OfflineData.preload='decoded'")]
    first, *others = (
        train_offline(tmp_path / str(i), atari_run, "--seed=1", *BRIEF, *STRIDED, ACCELERATOR, *place)
        for i, place in enumerate(places)
    )
    for other in others:
        assert_same_weights(first, other)
