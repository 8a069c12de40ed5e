"""Plays saved policies: to score them, or to collect a dataset."""

import ast
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from batch_rl.agents.compute import choose_compute
from batch_rl.agents.policy import Policy
from batch_rl.config.environment import option_bindings
from batch_rl.config.load import load_config
from batch_rl.envs.atari import rom_warning
from batch_rl.envs.emulator import check_playable
from batch_rl.envs.gym import gym_modules
from batch_rl.envs.make_env import evaluation_noops, with_noops, with_sticky_actions
from batch_rl.errors import UserError
from batch_rl.play.evaluation import SAME_TRAJECTORY, Evaluation
from batch_rl.play.randomness import Stream, random_stream
from batch_rl.runs.identity import finished_so_far, run_folder
from batch_rl.runs.policies import SavedPolicy, load_policy
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.storage.layout import run_of
from batch_rl.storage.manifest import is_in_colour
from batch_rl.training.run import run_experiment
from batch_rl.usercode.trust import ImportGuard


def open_policy(path: PathLike, iteration: int | None, trust: bool) -> tuple[SavedPolicy, ImportGuard]:
    """Reads a policy, and runs none of its code. Also returns the folders in which such code needs `trust`."""
    saved, named = load_policy(path, iteration), full_path(path)
    folders = [*[named] * named.is_dir(), *([saved.run.root] if saved.run else [])]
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
    on_step: Callable[[int, int], None],
) -> tuple[dict[str, Any], list[str]]:
    """Evaluates a saved policy. Returns a record of the scores, and any warnings about them.

    An option that is None keeps the value that the policy's own run had.
    """
    overrides = {"Agent.epsilon_eval": epsilon, "Runner.seed": seed}
    config = load_config(text=saved.config_text, offline=saved.offline, overrides=overrides, guard=guard)
    spec = with_sticky_actions(saved.environment, sticky_actions)
    if noop_max is None:
        # A default was for the run's own game, which may not be the one that is played now.
        own = config.runner.eval_noop_max or saved.eval_noop_max
        is_default = own is None or own == evaluation_noops(saved.environment) > 0
        noop_max = (evaluation_noops(spec) if is_default else own) or None
    spec = with_noops(spec, noop_max)
    check_playable(spec)
    evaluation = Evaluation(
        spec=spec,
        epsilon=config.agent.epsilon_eval,
        num_envs=config.runner.num_eval_envs,
        episodes=episodes,
    )
    with config.activated(), guard.importing(gym_modules(spec)):
        policy = Policy(
            config.agent, spec, choose_compute("auto", config.runner.precision, config.runner.deterministic)
        )
        scores = evaluation.play(
            policy, saved.weights(policy), random_stream(seed, Stream.EVALUATION), on_step
        )
    record = {
        "policy": str(saved.saved.path),
        "iteration": saved.iteration,
        "game": spec.game,
        "sticky_actions": spec.sticky_probability > 0,
        "epsilon": evaluation.epsilon,
        "noop_max": spec.noop_max,
        "episodes": len(scores.returns),
        "mean_return": np.mean(scores.returns),
        "std_return": np.std(scores.returns),
        "returns": scores.returns,
        "lengths": scores.lengths,
    }
    warnings = SAME_TRAJECTORY if scores.all_alike else None, rom_warning(spec), policy.compute.note
    return record, list(filter(None, warnings))


def collect(
    saved: SavedPolicy,
    guard: ImportGuard,
    destination: PathLike,
    *,
    steps: int,
    shard_steps: int,
    epsilon: float,
    sticky_actions: bool | None,
    num_envs: int,
    seed: int | None,
    follows_run: bool,
) -> None:
    """Runs the online loop with a frozen policy, so the result is an ordinary run folder.

    `follows_run` says that the user named a run and no iteration. A dataset that has begun then keeps the policy
    that was the newest at the time, even if that run has trained on since.
    """
    folder, path = run_folder(destination), saved.saved.path
    if begun := finished_so_far(folder):
        first = Path(ast.literal_eval(begun.settings.get("Runner.behaviour_policy", "None")) or path)
        path = first if follows_run and saved.run and run_of(first) == saved.run else path
    spec = with_sticky_actions(saved.environment, sticky_actions)
    check_playable(spec)
    if is_in_colour(spec):
        raise UserError(
            "This policy sees colour, and `batch-rl collect` logs only grey frames. Collect with a policy that "
            "learned from grey ones, and then add the colour with `batch-rl derive --color`."
        )
    iterations = -(-steps // shard_steps)
    environment: dict[str, Any] = {"Environment.gym_id": spec.game}
    if spec.kind == "atari":
        environment = {
            "Environment.game_name": spec.game,
            "Environment.sticky_actions": spec.sticky_probability > 0,
            "Environment.frame_skip": spec.frame_skip,
            "Environment.screen_size": spec.observation_shape[0],
            **option_bindings(spec),
        }
    overrides = {
        **environment,
        "Environment.stack_size": spec.stack_size,
        "Agent.epsilon_train": epsilon,
        "Agent.replay_scheme": None if "Agent.replay_scheme = 'rollout'" in saved.config_text else "uniform",
        "Environment.terminal_on_life_loss": False,
        "Agent.offline_share": 0.0,
        "Runner.behaviour_policy": str(path),
        "Runner.seed": seed,
        "Runner.num_iterations": iterations,
        "Runner.training_steps": -(-steps // iterations),
        "Runner.evaluation_steps": 0,
        "Runner.max_steps_per_episode": spec.max_episode_steps,
        "Runner.num_envs": num_envs,
        "Runner.num_workers": None,
        "Runner.compute_path": "auto",
        "Runner.policy_period": 100_000,  # The policy never changes.
    }
    stale = ("OfflineData.", "Runner.seed ", "Environment.sticky_probability")
    lines = (line for line in saved.config_text.splitlines() if not line.startswith(stale))
    config = load_config(text="\n".join(lines), overrides=overrides, guard=guard)
    run_experiment(config, destination)
