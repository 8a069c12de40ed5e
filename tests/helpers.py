"""What many tests share. Arguments that start with "--" are flags, and the others are gin bindings."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import resource
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest

from batch_rl import DatasetWriter, atari_environment, custom_environment
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest
from batch_rl.storage.provenance import Platform, PlatformChange

REPOSITORY = Path(__file__).parents[1]
OTHER_ALE = REPOSITORY / ".venv/other_ale"  # scripts/test.sh installs another version of ale-py there.
FIXTURES = Path(__file__).parent / "fixtures"

# The real emulator, network and loop on small frames.
SMALL_ATARI = (
    "--game=Breakout",
    "--seed=1",
    "Environment.screen_size=24",
    "Runner.num_iterations=3",
    "Runner.training_steps=150",
    "Runner.evaluation_steps=0",
    "Runner.max_steps_per_episode=70",
    "Runner.num_eval_envs=2",
    "Runner.num_workers=0",
    "Agent.min_replay_history=60",
    "Agent.epsilon_decay_period=100",
    "Agent.epsilon_train=0.2",
    "Agent.target_update_period=40",
    "Agent.replay_capacity=240",
    "Agent.batch_size=8",
)
# Five iterations of a CartPole agent with four hidden units. It takes about a second.
TINY = (
    "--seed=1",
    "Runner.num_iterations=5",
    "Runner.training_steps=40",
    "Runner.evaluation_steps=0",
    "Runner.policy_period=2",
    "Runner.num_envs=2",
    "Runner.num_workers=0",
    "Agent.min_replay_history=20",
    "Agent.replay_capacity=100",
    "Agent.epsilon_decay_period=60",
    "Agent.epsilon_train=0.3",
    "Agent.target_update_period=30",
    "Agent.batch_size=4",
    "DQNNetwork.hidden_sizes=(4,)",
)
# Two iterations of six offline updates.
BRIEF = (
    "Runner.num_iterations=2",
    "Runner.training_steps=24",
    "Runner.evaluation_steps=0",
    "Agent.target_update_period=16",
    "Agent.batch_size=4",
)


def slow(*values):
    """One case of a parametrised test, which `scripts/test.sh --quick` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def as_flags(arguments):
    return [a if a.startswith("--") else f"--gin_bindings={a}" for a in map(str, arguments)]


def train_flags(folder, *arguments, config="dqn_adam.gin"):
    return [f"--base_dir={folder}", f"--gin_files=configs/{config}", *as_flags(arguments)]


def train(folder, *arguments, config="dqn_adam.gin"):
    from batch_rl.baselines.train import _main

    _main(train_flags(folder, *arguments, config=config))
    return folder


def train_tiny(folder, *arguments):
    return train(folder, *TINY, *arguments, config="cartpole.gin")


def random_run(folder, game, *more):
    options = (
        "Runner.num_iterations=2",
        "Runner.training_steps=200",
        "Runner.max_steps_per_episode=100",
        "Runner.num_workers=0",
    )
    return train(folder, f"--game={game}", *options, *more, config="random.gin")


def as_if_made_by_another_ale(folder):
    manifest = read_manifest(RunFolder(folder))
    platforms = (PlatformChange(0, Platform(versions={"ale-py": "0.0"})),)
    write_manifest(RunFolder(folder), dataclasses.replace(manifest, platforms=platforms))


def train_offline(folder, data, *arguments, config="dqn.gin"):
    from batch_rl.fixed_replay.train import _main

    _main([f"--replay_dir={data}", *train_flags(folder, *arguments, config=f"offline/{config}")])
    return folder


def train_command(folder, *arguments, config="dqn_adam.gin"):
    return [sys.executable, "-m", "batch_rl.baselines.train", *train_flags(folder, *arguments, config=config)]


def cli(*arguments):
    """Runs a `batch-rl` command in this process, and returns its exit status."""
    from batch_rl.cli import _dispatch

    return _dispatch(list(map(str, arguments))) or 0


def run(command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def run_with(package, script, *arguments):
    """Runs a script where the peers are installed. PyTorch must not fork a process that has loaded JAX anyway."""
    python = os.environ.get("BATCH_RL_PEER_PYTHON", sys.executable)
    if run([python, "-c", f"import importlib.util as u; assert u.find_spec('{package}')"]).returncode:
        pytest.skip(f"needs {package}")
    result = run([python, "-c", script, *arguments], env={**os.environ, "PYTHONPATH": str(REPOSITORY)})
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


def digests(folder, *patterns):
    """A hash per file; by default of the shards and sidecars."""
    paths = [path for pattern in patterns or ("replay_logs/*", "meta/*") for path in folder.glob(pattern)]
    assert paths
    return {str(p.relative_to(folder)): hashlib.md5(p.read_bytes()).hexdigest() for p in paths if p.is_file()}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def last_weights(folder):
    path = max((folder / "policies").iterdir(), key=lambda path: int(path.name.split(".")[1]))
    with np.load(path) as arrays:
        return {name: arrays[name] for name in arrays if name != "record"}


def assert_same_weights(folder, other):
    np.testing.assert_equal(last_weights(folder), last_weights(other))


def toy_episode(number, length, rewards=None, truncated=False):
    """An episode whose frame t is [number + 1, t + 1], so that any frame says where it came from."""
    frames = np.stack([np.full(length + 1, number + 1), np.arange(1, length + 2)], axis=1).astype(np.uint8)
    return {
        "observations": frames,
        "actions": (np.arange(length) + number) % 3,
        "rewards": np.arange(length) % 5 - 2.0 if rewards is None else np.array(rewards, float),
        "truncated": truncated,
    }


def write_toy(folder, episodes, *, stack_size=4, clip_rewards=False, name="toy", **options):
    spec = custom_environment(name, (2,), 5, stack_size=stack_size, clip_rewards=clip_rewards)
    with DatasetWriter(folder, spec, **options) as writer:
        for episode in episodes:
            writer.add_episode(**episode)
    return folder


def write_games(root):
    """Breakout and MsPacman with 60 steps, and two runs of Pong with 18 actions and 90 steps each."""
    for number, (game, runs) in enumerate(
        {"Breakout": [range(6)], "MsPacman": [range(6)], "Pong": [range(9), range(9, 18)]}.items()
    ):
        spec = atari_environment(game, screen_size=4, full_action_space=game == "Pong")
        for seed, episodes in enumerate(runs):
            with DatasetWriter(root / game / str(seed), spec, shard_steps=20) as writer:
                for episode in episodes:
                    frames = np.zeros((11, 4, 4), np.uint8)
                    frames[:, 0, :3] = [[number, episode, step] for step in range(11)]
                    writer.add_episode(frames, (episode + np.arange(10)) % 4, np.ones(10))
    return root


_environment = functools.cache(atari_environment)


def write_scored(folder, scores, game="Pong", seed=1, agent="cql", *, planned=None, settings=(), **data):
    """The manifest and metrics of an offline run that had these evaluations. `data` changes its data's record."""
    from batch_rl.storage.layout import RunFolder
    from batch_rl.storage.manifest import Manifest, write_manifest
    from batch_rl.storage.metrics_file import write_metrics
    from batch_rl.storage.provenance import DataRun, FirstWeights, FixedData

    spec = data.pop("environment", None) or _environment(game)
    logger = {"path": f"/data/{game}/{seed}", "agent": "dqn", "seed": seed, "shards": 3}
    logger |= {"shard_returns": (-20, 10, 5), **data.pop("logger", {})}
    logger.setdefault("checksum", zlib.crc32(logger["path"].encode()))
    parents = data.pop("runs", [DataRun(**logger)])
    if path := data.pop("initial_weights", None):
        parents = [FirstWeights(path=path), *parents]
    fields = {
        "parents": tuple(parents),
        "platforms": data.pop("platforms", ()),
        "protocol": data.pop("protocol", None),
    }
    data = {"subset": "all", "steps": 1000, "episodes": 9, "mean_return": 0.0, **data}
    fields |= {
        "fixed_data": FixedData(**{"played_game_return": data["mean_return"], **data}),
        "offline": True,
    }
    bindings = {
        "Agent.name": repr(agent),
        "Agent.update_period": "4",
        "Runner.seed": str(seed),
        **dict(settings),
    }
    fields |= {"agent": agent, "seed": seed, "settings": bindings, "iterations": len(scores)}
    run = RunFolder(folder)
    write_manifest(run, Manifest(environment=spec, planned_iterations=planned or len(scores), **fields))
    lines = [
        {"iteration": k, "steps": 250_000 * (k + 1), "eval_return": score} for k, score in enumerate(scores)
    ]
    write_metrics(run, lines)
    return folder


def assert_same_steps(data, other, *, final_frames=True):
    assert (data.num_steps, data.num_episodes) == (other.num_steps, other.num_episodes)
    for ours, theirs in zip(data.episodes, other.episodes, strict=True):
        stop = None if final_frames else -1
        np.testing.assert_array_equal(ours.observations[:stop], theirs.observations[:stop])
        np.testing.assert_array_equal(ours.actions, theirs.actions)
        np.testing.assert_array_equal(ours.rewards, theirs.rewards)


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def flip_byte(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 0x55
    path.write_bytes(data)


class Stage:
    """Shows a window the episodes that a test plays by hand, on a board as a pool would."""

    def __init__(self, window, episodes):
        from batch_rl.envs.board import Board

        self.window, self.playing = window, list(episodes)
        self._board = Board(self.playing[0].spec, len(self.playing), logs=True)
        window.follow(self._board, lives_end_returns=True)
        if not window.tick:
            window.begin(self.playing)

    def end_tick(self, begun=(), lost_lives=()):
        """Call it once each episode has taken a step, with those that follow the ones that have ended."""
        board = self._board
        board.tick += 1
        slots, frames = board.slots[board.tick], board.frames[board.tick]
        for e, episode in enumerate(self.playing):
            ending = episode.ended + episode.truncated
            slots["step"][e] = episode.actions[-1], episode.rewards[-1], ending
            slots["lost_life"][e] = e in lost_lives
        for episode in begun:
            self.playing[episode.emulator] = episode
        for e, episode in enumerate(self.playing):
            frames[e] = episode.rows(episode.length + episode.spec.stack_size - 1, 1)[0]
        self.window.end_tick(begun)
