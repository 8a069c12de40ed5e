"""Each game's one scale: the two returns that scores are normalised between. Random play's is 0, a reference's 1."""

import csv
import functools
import statistics
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np

from batch_rl.envs.gym import gym_modules
from batch_rl.errors import UserError, suggest
from batch_rl.play.scores import random_returns
from batch_rl.report._runs import FULL_TIME_LIMIT, RunSummary, group_by
from batch_rl.storage.manifest import EnvironmentSpec

_RANDOM_STEPS = 10_000
_PUBLISHED_COLUMNS = {"human": "human", "dqn": "dqn_2019"}
# Each value of --normalize, and the score that it maps to 1.
REFERENCES = {
    "human": "the human score",
    "dqn": "the 2019 DQN's final score",
    "behaviour": "the best score of the agent that logged the data",
    "data": "the mean return of the data trained on",
}


class Scale(NamedTuple):
    random: float | None = None
    reference: float | None = None
    problem: str | None = None  # Why scores cannot be normalised, in words that follow "because".
    data: str = ""  # The data that the reference is of, unless it is a published score.
    variant: tuple[int | None, int | None] = (None, None)  # The game's mode and difficulty.

    def applied_to(self, run: RunSummary) -> "Scale":
        if self.problem or _variant(run) == self.variant:
            return self
        return Scale(problem="the reference is of another mode or difficulty")

    def normalise(self, score: float) -> float:
        assert self.random is not None and self.reference is not None and not self.problem
        return (score - self.random) / (self.reference - self.random)


def parse_normalize(text: str) -> str:
    name = text.strip().lower().replace("behavior", "behaviour")
    if name not in REFERENCES:
        advice = f"{suggest(name, REFERENCES)} Use one of {', '.join(REFERENCES)}."
        raise UserError(f"--normalize cannot be '{text}'.{advice}")
    return name


@functools.cache
def published_scores() -> dict[str, dict[str, float]]:
    """The figures of scores.csv, by game and column. A figure that was never published is left out."""
    lines = resources.files(__package__).joinpath("scores.csv").read_text(encoding="utf-8").splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {row["game"]: {k: float(v) for k, v in row.items() if v and k != "game"} for row in rows}


def scale_for(runs: Sequence[RunSummary], normalize: str) -> Scale:
    """Returns the scale that all these runs of one game share. Their order does not matter."""
    runs = sorted(runs, key=_unusualness)
    if normalize in _PUBLISHED_COLUMNS:
        return _published_scale(runs[0].manifest.environment, normalize)
    return _data_scale([run for run in runs if run.data], normalize)


def _variant(run: RunSummary) -> tuple[int | None, int | None]:
    return run.manifest.environment.mode, run.manifest.environment.difficulty


def _unusualness(run: RunSummary) -> tuple[bool, bool, int, float, str]:
    """Sorts first the run whose environment is the most like its data's, and then like the published scores'."""
    spec = run.manifest.environment
    limit = spec.max_episode_steps or FULL_TIME_LIMIT
    return run.changes_the_game, _variant(run) != (None, None), -limit, -spec.sticky_probability, repr(spec)


def _published_scale(spec: EnvironmentSpec, normalize: str) -> Scale:
    whose = "human" if normalize == "human" else "2019 DQN"
    figures = published_scores().get(spec.game, {}) if spec.kind == "atari" else {}
    if (reference := figures.get(_PUBLISHED_COLUMNS[normalize])) is None:
        return Scale(problem=f"no {whose} score is published")
    random = figures["random"] if "random" in figures else random_return(spec)[0]
    problem = f"the {whose} score is no better than random play" if reference <= random else None
    return Scale(random, reference, problem)


def _data_scale(runs: Sequence[RunSummary], normalize: str) -> Scale:
    """The reference is that of the best kind of data. A kind is a folder and a subset, and has a dataset per seed."""
    if not runs:
        return Scale(problem="no run of the game has data to be measured against")
    alike = [run for run in runs if _variant(run) == _variant(runs[0]) and not run.clipped_data]
    references = {run: value for run in alike if (value := _reference(run, normalize)) is not None}
    kinds, means = group_by(references, lambda run: run.data_kind), {}
    for name, kind in sorted(kinds.items()):
        datasets = {(run.manifest.data_checksums, references[run]) for run in kind}  # Each counts once.
        means[name] = statistics.fmean(reference for _, reference in datasets)
    best = max(means, key=means.__getitem__, default=None)
    spec = (kinds[best] if best else runs)[0].manifest.environment
    if spec.kind == "custom" or gym_modules(spec):  # A report never imports a module that a folder names.
        return Scale(problem="random play cannot be measured without the environment's own code")
    random, error = random_return(spec)
    if not best and runs[0].clipped_data:
        return Scale(random, None, "imported data has only clipped returns")
    if not best:
        return Scale(random, None, "the run does not record that score of its data")
    problem = "the data is no better than random play" if means[best] - random <= 2 * error else None
    return Scale(random, means[best], problem, best, _variant(runs[0]))


def _reference(run: RunSummary, normalize: str) -> float | None:
    """For "behaviour", it is the mean over the runs that logged the data of each one's best iteration."""
    if normalize == "data":
        return run.fixed_data_return
    returns = [entry.shard_returns for entry in run.manifest.data_runs]
    if not (run.offline and run.data and returns and all(returns)) or run.data.several_games:
        return None
    return float(np.mean([max(iterations) for iterations in returns]))


@functools.cache
def random_return(spec: EnvironmentSpec) -> tuple[float, float]:
    """The mean return of seeded random play under these settings, and its standard error."""
    returns = random_returns(spec, _RANDOM_STEPS, episodes=3)
    return float(np.mean(returns)), float(np.std(returns, ddof=1) / np.sqrt(len(returns)))
