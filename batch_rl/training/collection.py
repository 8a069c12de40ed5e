"""`batch-rl collect`: turns a saved policy's config into that of a frozen run, and starts the run."""

import ast
from pathlib import Path

from batch_rl.config.environment import option_bindings
from batch_rl.config.load import load_config
from batch_rl.envs.emulator import check_playable
from batch_rl.envs.options import with_sticky_actions
from batch_rl.errors import UserError
from batch_rl.runs.identity import finished_so_far, run_folder
from batch_rl.runs.policies import SavedPolicy
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.layout import run_of
from batch_rl.storage.manifest import is_in_colour
from batch_rl.training.run import run_experiment
from batch_rl.training.trainer import RunPaths
from batch_rl.usercode.trust import ImportGuard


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
    folder, path = run_folder(destination), saved.path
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
    environment: dict[str, object] = {"Environment.gym_id": spec.game}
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
    run_experiment(config, RunPaths(folder, behaviour_policy=saved if path == saved.path else None))
