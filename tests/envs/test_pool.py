import dataclasses

import pytest

from batch_rl import UserError, atari_environment
from batch_rl.envs.pool import Pool, _shares
from batch_rl.errors import Crash


@pytest.mark.parametrize("workers", [0, 1])
def test_an_emulator_that_cannot_start_says_why(workers):
    spec = dataclasses.replace(atari_environment("Pong"), rom_md5="0" * 32)
    with pytest.raises(UserError, match="0" * 32), Pool(spec, 1, workers) as pool:
        pool.reset([0])


def test_a_killed_worker_is_a_crash_that_the_launcher_may_resume():
    with pytest.raises(Crash, match="died with status -9"), Pool(atari_environment("Pong"), 1, 1) as pool:
        pool._workers[0].process.kill()
        pool.reset([0])


@pytest.mark.parametrize(
    ("size", "workers", "crowded", "counts"),
    [(16, 2, False, [8, 8]), (16, 2, True, [7, 9]), (5, 3, True, [1, 2, 2]), (16, 4, True, [2, 5, 4, 5])],
)
def test_a_worker_that_shares_its_core_gets_fewer_emulators(size, workers, crowded, counts):
    shares = _shares(size, workers, crowded)
    assert list(map(len, shares)) == counts and [i for share in shares for i in share] == list(range(size))
