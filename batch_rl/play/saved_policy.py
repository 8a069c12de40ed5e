"""Opens a saved policy and scores it, for `batch-rl evaluate`."""

from dataclasses import dataclass, replace

import numpy as np

from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config
from batch_rl.console.progress import progress
from batch_rl.envs.atari import rom_warning
from batch_rl.envs.emulator import check_playable
from batch_rl.envs.gym import gym_modules
from batch_rl.envs.options import evaluation_noops, with_noops, with_sticky_actions
from batch_rl.play.evaluation import SAME_TRAJECTORY, Evaluation
from batch_rl.play.randomness import Stream, random_stream
from batch_rl.runs.policies import SavedPolicy, load_policy
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.usercode.trust import ImportGuard


@dataclass(frozen=True, kw_only=True)
class PolicyScores:
    """A saved policy's scores, and the settings that it played with. The fields are the keys of `evaluate --json`."""

    policy: str  # Its file.
    iteration: int
    game: str
    sticky_actions: bool
    epsilon: float
    noop_max: int
    episodes: int
    mean_return: float
    std_return: float
    returns: list[float]
    lengths: list[int]


def open_policy(path: PathLike, iteration: int | None, trust: bool) -> tuple[SavedPolicy, ImportGuard]:
    """Reads a policy, and runs none of its code. Also returns the folders in which such code needs `trust`."""
    saved, named = load_policy(path, iteration), full_path(path)
    folders = [named] if named.is_dir() else []
    if saved.run:
        folders.append(saved.run.root)
    return saved, ImportGuard(folders, trust)


def evaluate(
    saved: SavedPolicy,
    guard: ImportGuard,
    *,
    episodes: int,
    epsilon: float | None,
    sticky_actions: bool | None,
    noop_max: int | None,
    seed: int,
) -> tuple[PolicyScores, list[str]]:
    """Evaluates a saved policy. Returns a record of the scores, and any warnings about them.

    An option that is None keeps the value that the policy's own run had.
    """
    overrides = {"Agent.epsilon_eval": epsilon, "Runner.seed": seed}
    config = load_config(text=saved.config_text, offline=saved.offline, overrides=overrides, guard=guard)
    spec = with_sticky_actions(saved.environment, sticky_actions)
    if noop_max is None and spec.kind == "atari":
        # A default was for the run's own game, which may not be the one that is played now.
        own = config.runner.eval_noop_max or saved.eval_noop_max
        is_default = own is None or own == evaluation_noops(saved.environment) > 0
        noop_max = (evaluation_noops(spec) if is_default else own) or None
    spec = with_noops(spec, noop_max)
    check_playable(spec)
    runner, epsilon = config.runner, config.agent.epsilon_eval
    evaluation = Evaluation(spec=spec, epsilon=epsilon, num_envs=runner.num_eval_envs, episodes=episodes)

    def show_progress(steps: int, done: int) -> None:
        progress(done / episodes, f"{steps:,} steps")

    with config.activated(), guard.importing(gym_modules(spec)):
        policy = Policy(config.agent, spec, replace(runner, compute_path="auto").compute())
        rng = random_stream(seed, Stream.EVALUATION)
        scores = evaluation.play(policy, saved.weights(policy), rng, show_progress)
    record = PolicyScores(
        policy=str(saved.path),
        iteration=saved.iteration,
        game=spec.game,
        sticky_actions=spec.sticky_probability > 0,
        epsilon=epsilon,
        noop_max=spec.noop_max,
        episodes=len(scores.returns),
        mean_return=float(np.mean(scores.returns)),
        std_return=float(np.std(scores.returns)),
        returns=scores.returns,
        lengths=scores.lengths,
    )
    warnings = SAME_TRAJECTORY if scores.all_alike else None, rom_warning(spec), policy.compute.note
    return record, list(filter(None, warnings))
