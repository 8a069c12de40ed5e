"""The two returns that a run's score is normalised between: random play's is 0, and a reference's is 1."""

import csv
import functools
from importlib import resources
from typing import NamedTuple

import numpy as np

from batch_rl.dataset.manifest import EnvironmentSpec
from batch_rl.envs.emulator import Emulator, stuck_frames
from batch_rl.envs.gym import gym_modules
from batch_rl.tools.report._runs import RunSummary

_RANDOM_STEPS = 10_000
_PUBLISHED_COLUMNS = {"human": "human", "dqn": "dqn_2019"}


class Scale(NamedTuple):
    random: float | None = None
    reference: float | None = None
    problem: str | None = None  # Why the run cannot be normalised, in words that follow "because".

    def normalise(self, score: float) -> float:
        assert self.random is not None and self.reference is not None and not self.problem
        return (score - self.random) / (self.reference - self.random)


@functools.cache
def published_scores() -> dict[str, dict[str, float]]:
    """The figures of scores.csv, by game and column. A figure that was never published is left out."""
    lines = resources.files(__package__).joinpath("scores.csv").read_text(encoding="utf-8").splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {row["game"]: {k: float(v) for k, v in row.items() if v and k != "game"} for row in rows}


def scale_for(run: RunSummary, normalize: str) -> Scale:
    return (
        _published_scale(run, normalize) if normalize in _PUBLISHED_COLUMNS else _data_scale(run, normalize)
    )


def _published_scale(run: RunSummary, normalize: str) -> Scale:
    spec, whose = run.manifest.environment, "human" if normalize == "human" else "2019 DQN"
    figures = published_scores().get(run.game, {}) if spec.kind == "atari" else {}
    if (reference := figures.get(_PUBLISHED_COLUMNS[normalize])) is None:
        return Scale(problem=f"no {whose} score is published")
    if spec.mode is not None or spec.difficulty is not None:
        return Scale(problem=f"the {whose} score is of the game's default mode and difficulty")
    random = figures["random"] if "random" in figures else random_return(spec)[0]
    problem = f"the {whose} score is no better than random play" if reference <= random else None
    return Scale(random, reference, problem)


def _data_scale(run: RunSummary, normalize: str) -> Scale:
    spec = run.manifest.environment
    if not run.data:
        return Scale(problem="an online run has no data to be measured against")
    if spec.kind == "custom" or gym_modules(spec):  # A report never imports a module that a folder names.
        return Scale(problem="random play cannot be measured without the environment's own code")
    random, error = random_return(spec)
    if run.clipped_data:
        return Scale(random, None, "imported data has only clipped returns")
    reference = run.fixed_data_return if normalize == "data" else _best_behaviour(run)
    if reference is None:
        return Scale(random, None, "the run does not record that score of its data")
    problem = "the data is no better than random play" if reference - random <= 2 * error else None
    return Scale(random, reference, problem)


def _best_behaviour(run: RunSummary) -> float | None:
    """The mean training return of the best iteration of each run that logged the data, averaged over those runs."""
    returns = [entry.get("shard_returns") for entry in run.data["runs"]]
    if not returns or not all(returns) or "played_game_return" in run.data:  # That data mixes several games.
        return None
    return float(np.mean([max(iterations) for iterations in returns]))


@functools.cache
def random_return(spec: EnvironmentSpec) -> tuple[float, float]:
    """The mean return of seeded random play under these settings, and its standard error."""
    emulator, rng = Emulator(spec), np.random.default_rng(0)
    returns: list[float] = []
    steps = 0
    while steps < _RANDOM_STEPS or len(returns) < 3:
        emulator.reset(len(returns))
        returns.append(0.0)
        ended = False
        while not ended:
            stuck = stuck_frames(spec, rng.random(1)).item()
            _, reward, ended, _ = emulator.step(int(rng.integers(spec.num_actions)), stuck)
            returns[-1] += reward
            steps += 1
    return float(np.mean(returns)), float(np.std(returns, ddof=1) / np.sqrt(len(returns)))
