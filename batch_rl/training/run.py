"""Starts a run: checks its folder, prints what it will do, and holds the folder's lock while the loop runs."""

import contextlib
from collections.abc import Iterator, Sequence

import jax

from batch_rl.config.settings import ATARI_OPTIONS, Config
from batch_rl.config.unread import refuse_unread
from batch_rl.console.output import say
from batch_rl.console.wording import counted, on_or_off
from batch_rl.dataset.reader import read_runs
from batch_rl.envs.gym import atari_note, gym_modules
from batch_rl.errors import UserError
from batch_rl.play.collect import remark_on_time_outs
from batch_rl.runs.identity import existing_run, run_folder
from batch_rl.runs.placing import check_placing
from batch_rl.runs.platform import describe_platform
from batch_rl.runs.policies import SavedPolicy
from batch_rl.runs.store import Store, plan_resume
from batch_rl.runs.wandb_log import WandbLog, import_wandb
from batch_rl.storage.discovery import PathLike, named_folder
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.metrics_file import Metrics
from batch_rl.system.gpus import find_gpus
from batch_rl.system.signals import StopFlag, stop_on_signals
from batch_rl.training.frozen import FrozenTrainer
from batch_rl.training.loop import Loop, OnIteration, Trainer
from batch_rl.training.offline import OfflineTrainer
from batch_rl.training.online import OnlineTrainer
from batch_rl.usercode.trust import ImportGuard


def build_trainer(
    config: Config,
    replay_dirs: Sequence[PathLike] | None = None,
    folder: RunFolder | None = None,
    init_checkpoint_dir: PathLike | None = None,
    behaviour_policy: SavedPolicy | None = None,
) -> Trainer:
    """Builds the trainer that a config asks for: offline, online, or one that plays without learning."""
    if config.offline:
        return OfflineTrainer(config, replay_dirs or (), folder, init_checkpoint_dir)
    if config.agent.network and not config.runner.behaviour_policy:
        return OnlineTrainer(config, replay_dirs, folder, init_checkpoint_dir)
    if replay_dirs or init_checkpoint_dir:
        raise UserError(
            "Nothing learns in this run, so it has no use for --replay_dir or --init_checkpoint_dir."
        )
    return FrozenTrainer(config, folder, behaviour_policy)


def run_experiment(
    config: Config,
    base_dir: PathLike | None,
    *,
    replay_dirs: Sequence[PathLike] | None = None,
    init_checkpoint_dir: PathLike | None = None,
    behaviour_policy: SavedPolicy | None = None,
    dry_run: bool = False,
    trust: bool = False,
    handle_signals: bool = True,
    on_iteration: OnIteration | None = None,
    wandb: bool | str = False,
) -> list[Metrics]:
    """Runs the iterations that `base_dir` lacks. Returns the metrics of the whole run, earlier iterations too.

    A dry run only checks and prints the experiment. If `handle_signals` is False, no signal handlers are installed.
    `wandb` is the Weights & Biases project to copy the metrics to, or True for the default one.
    `behaviour_policy` is the one that the config names, if the caller has already loaded it.
    """
    if wandb:
        import_wandb(wandb)
    folder = run_folder(base_dir) if base_dir or not dry_run else None
    played = replay_dirs if config.offline and config.runner.evaluation_steps else None
    with config.activated(), environment_code(played, trust), contextlib.ExitStack() as stack:
        trainer = build_trainer(config, replay_dirs, folder, init_checkpoint_dir, behaviour_policy)
        refuse_unread(trainer.config)
        # Before the lock, so that a refusal writes nothing.
        found = existing_run(folder, trainer.manifest, config.own_defaults) if folder else None
        if folder and not found:
            check_placing(folder, trainer.config, trainer.manifest, behaviour_policy)
        print_header(trainer, [f"Output folder: {folder.root if folder else 'none yet'}", *trainer.plan])
        if dry_run or not folder:
            if folder and found:
                plan_resume(folder, found, config.runner.num_iterations)
            say(f"\n{trainer.config.text.rstrip()}")
            return []
        lock = stack.enter_context(RunLock(folder))
        stop = stack.enter_context(stop_on_signals()) if handle_signals else StopFlag()
        if wandb:
            on_iteration = stack.enter_context(_also_to_wandb(folder, trainer.manifest, wandb, on_iteration))
        while True:
            with contextlib.closing(trainer):
                found = existing_run(folder, trainer.manifest, config.own_defaults)
                store = Store(folder, lock, trainer.manifest, found)
                records = Loop(trainer, store, lock, stop, on_iteration).run()
            if not store.fills_a_gap:
                break
            trainer = build_trainer(config, replay_dirs, folder, init_checkpoint_dir, behaviour_policy)
    say(f"Finished {counted(store.manifest.iterations, 'iteration')} in {folder.root}")
    if isinstance(trainer, FrozenTrainer):
        remark_on_time_outs(folder, store.manifest, "A larger epsilon lets it make that move by chance.")
    return records


@contextlib.contextmanager
def _also_to_wandb(
    folder: RunFolder, manifest: Manifest, project: bool | str, on_iteration: OnIteration | None
) -> Iterator[OnIteration]:
    """Yields a callback that sends the new metrics to W&B, and then calls `on_iteration`."""
    log, finished = WandbLog(folder, manifest, project), False

    def send_and_call(record: Metrics) -> None:
        log.send()
        if on_iteration:
            on_iteration(record)

    try:
        yield send_and_call
        log.send()  # A run that was complete already has made no call.
        finished = True
    finally:
        log.close(finished=finished)


def environment_code(
    replay_dirs: Sequence[PathLike] | None, trust: bool
) -> contextlib.AbstractContextManager[None]:
    """Returns a context that imports the modules which the data's Gymnasium environment needs.

    An offline run needs them because it is evaluated in that environment. Code that lies inside the data's own
    folders runs only with `trust`.
    """
    runs = read_runs(replay_dirs) if replay_dirs else []
    folders = [*map(named_folder, replay_dirs or ()), *(folder.root for folder, _ in runs)]
    return ImportGuard(folders, trust).importing(
        name for _, m in runs[:1] for name in gym_modules(m.environment)
    )


def print_header(trainer: Trainer, details: Sequence[str]) -> None:
    config, spec, compute = trainer.config, trainer.policy.spec, trainer.policy.compute
    platform = describe_platform(compute, {})
    cores = counted(platform.cores or 1, "core")
    unused_gpu = find_gpus().note if jax.default_backend() == "cpu" else None
    values = {name: getattr(config.environment, name) for name in ATARI_OPTIONS}
    options = [f"{name} {value}" for name, value in values.items() if value is not None]
    lines = [
        f"Game: {spec.game}   Sticky actions: {on_or_off(spec.sticky_probability)}   "
        f"Agent: {config.agent.name}   Seed: {config.runner.seed}"
        + ("" if "Runner.seed" in config.given.values else " (the default: pass --seed for another run)"),
        f"Options: {', '.join(options)}" if options else "",
        f"Device: {platform.device} ({cores})   Compute path: {platform.compute_path}",
        *details,
        *(
            f"Note: {note}"
            for note in (*trainer.notes, atari_note(spec), unused_gpu, compute.note, *config.notes)
            if note
        ),
    ]
    say("\n".join(filter(None, lines)))
