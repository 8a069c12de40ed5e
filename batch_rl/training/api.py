"""`batch_rl.train` and `batch_rl.train_offline`: the two training commands, as functions."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from batch_rl.errors import UserError
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.metrics_file import Metrics
from batch_rl.system.gpus import jax_environment


def train(
    base_dir: PathLike,
    *,
    gin_files: PathLike | Iterable[PathLike] = (),
    gin_bindings: str | Iterable[str] = (),
    game: str | None = None,
    seed: int | None = None,
    sticky_actions: bool | None = None,
    init_checkpoint_dir: PathLike | None = None,
    replay_dir: PathLike | Iterable[PathLike] = (),
    subset: str | None = None,
    on_iteration: Callable[[Metrics], object] | None = None,
    wandb: bool | str = False,
) -> list[Metrics]:
    """Trains an agent online and logs every step, as `batch-rl train` does. Call it again to resume.

    Example:
        metrics = batch_rl.train("data/Pong/1", gin_files=["configs/dqn.gin"], game="Pong", seed=1)
        print(metrics[-1]["eval_return"])

    Args:
        base_dir: the run's folder.
        gin_files: config files, read in order. The shipped ones, such as "configs/dqn.gin", are found from anywhere.
        gin_bindings: lines such as "Runner.num_iterations = 10". They win over the files.
        game: an Atari game, such as "Pong". This and the next two win over the config, unless they are None.
        seed: the run's seed.
        sticky_actions: whether the game sometimes repeats the last action in place of the chosen one.
        init_checkpoint_dir: a run of either kind, or a policy file, whose weights the agent begins from.
        replay_dir: fixed data, from which `Agent.offline_share` of each batch is drawn. See `train_offline`.
        subset: the part of that data to draw from.
        on_iteration: called with the metrics of each new iteration, once it is saved and evaluated. If it raises,
            the run stops, and can be resumed.
        wandb: a Weights & Biases project that gets the config and the metrics, or True for the default one.

    Returns:
        A dict for each of the run's iterations, those of earlier calls included, as in its `metrics.jsonl`.

    Raises:
        UserError: for a mistake that the caller can mend, such as an unknown game or a full disk.
    """
    short = {"game": game, "seed": seed, "sticky_actions": sticky_actions, "subset": subset}
    parents = _texts("replay_dir", replay_dir or (), "data/Pong/1"), init_checkpoint_dir
    return _run(base_dir, False, *parents, gin_files, gin_bindings, short, on_iteration, wandb)


def train_offline(
    base_dir: PathLike,
    *,
    replay_dir: PathLike | Iterable[PathLike],
    gin_files: PathLike | Iterable[PathLike] = (),
    gin_bindings: str | Iterable[str] = (),
    subset: str | None = None,
    seed: int | None = None,
    init_checkpoint_dir: PathLike | None = None,
    on_iteration: Callable[[Metrics], object] | None = None,
    wandb: bool | str = False,
) -> list[Metrics]:
    """Trains an agent on logged data, as `batch-rl train-offline` does. Call it again to resume.

    Example:
        metrics = batch_rl.train_offline(
            "runs/cql/Pong/1", replay_dir="data/Pong/1", gin_files=["configs/offline/cql.gin"], subset="10%"
        )

    Args:
        base_dir: the folder of this run, which is not the data's.
        replay_dir: the data: a name that `load` takes, a run's folder, a game's folder of runs, or a list of these.
        subset: the part of the data to learn from, such as "10%" or "shards:0-9". None leaves it to the config.

    The other arguments, the result and the errors are those of `train`.
    """
    if not (replay_dirs := _texts("replay_dir", replay_dir, "data/Pong/1")):
        raise UserError("replay_dir is empty. Name the data's folder, such as 'data/Pong/1'.")
    short = {"subset": subset, "seed": seed}
    return _run(
        base_dir, True, replay_dirs, init_checkpoint_dir, gin_files, gin_bindings, short, on_iteration, wandb
    )


def _run(
    base_dir: PathLike,
    offline: bool,
    replay_dirs: list[str],
    init_checkpoint_dir: PathLike | None,
    gin_files: Any,
    gin_bindings: Any,
    short: dict[str, Any],
    on_iteration: Callable[[Metrics], object] | None,
    wandb: bool | str,
) -> list[Metrics]:
    if not (base_dir and isinstance(base_dir, str | os.PathLike)):
        raise UserError(f"base_dir must name the run's folder, such as 'data/Pong/1', not {base_dir!r}.")
    if not (on_iteration is None or callable(on_iteration)):  # Or it would fail only after a whole iteration.
        raise UserError(f"on_iteration must be a function that takes a dict, not {on_iteration!r}.")
    if not isinstance(init_checkpoint_dir, str | os.PathLike | None):
        raise UserError(
            f"init_checkpoint_dir must name a run or a policy file, not {repr(init_checkpoint_dir)[:60]}."
        )
    if not isinstance(wandb, bool | str):
        raise UserError(f"wandb must be True or the name of a project, not {repr(wandb)[:60]}.")
    files = _texts("gin_files", gin_files, "configs/dqn.gin")
    bindings = _texts("gin_bindings", gin_bindings, "Agent.gamma = 0.9")
    short = {name: value.item() if isinstance(value, np.generic) else value for name, value in short.items()}
    with jax_environment():
        # Imported here, because `import batch_rl` must not load JAX.
        from batch_rl.config.load import load_config, shorthands
        from batch_rl.runs.identity import run_folder
        from batch_rl.training.run import run_experiment
        from batch_rl.training.trainer import RunPaths

        config = load_config(files, bindings, offline=offline, overrides=shorthands(**short))
        paths = RunPaths(run_folder(base_dir), replay_dirs, init_checkpoint_dir)
        return run_experiment(config, paths, handle_signals=False, on_iteration=on_iteration, wandb=wandb)


def _texts(name: str, given: Any, example: str) -> list[str]:
    """Turns one string or path, or several of them, into a list of strings."""
    several = isinstance(given, Iterable) and not isinstance(given, str | dict)
    entries = list(given) if several else [given]
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise UserError(f"{name} must be a list of strings, such as [{example!r}], not {repr(given)[:60]}.")
    return [os.fspath(entry) for entry in entries]
