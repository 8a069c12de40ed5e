"""Starts a run: checks its folder, prints what it will do, and holds the folder's lock while the loop runs."""

import contextlib
from collections.abc import Iterator, Sequence

import jax

from batch_rl.config.settings import ATARI_OPTIONS, Config
from batch_rl.config.unread import refuse_unread
from batch_rl.console.output import say
from batch_rl.console.wording import counted, on_or_off
from batch_rl.envs.gym import atari_note
from batch_rl.play.collect import remark_on_time_outs
from batch_rl.runs.identity import existing_run
from batch_rl.runs.placing import check_placing
from batch_rl.runs.platform import describe_platform
from batch_rl.runs.store import Store, plan_resume
from batch_rl.runs.wandb_log import WandbLog, import_wandb
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.metrics_file import Metrics
from batch_rl.system.gpus import find_gpus
from batch_rl.system.signals import StopFlag, stop_on_signals
from batch_rl.training.frozen import FrozenTrainer
from batch_rl.training.loop import Loop, OnIteration
from batch_rl.training.offline import OfflineTrainer
from batch_rl.training.online import OnlineTrainer
from batch_rl.training.trainer import RunPaths, Trainer


def build_trainer(config: Config, paths: RunPaths) -> Trainer:
    """Builds the trainer that a config asks for: offline, online, or one that plays without learning."""
    if config.offline:
        return OfflineTrainer(config, paths)
    learns = config.agent.network and not config.runner.behaviour_policy
    return OnlineTrainer(config, paths) if learns else FrozenTrainer(config, paths)


def run_experiment(
    config: Config,
    paths: RunPaths,
    *,
    dry_run: bool = False,
    handle_signals: bool = True,
    on_iteration: OnIteration | None = None,
    wandb: bool | str = False,
) -> list[Metrics]:
    """Runs the iterations that the run's folder lacks. Returns the metrics of the whole run, earlier iterations too.

    A dry run only checks and prints the experiment. If `handle_signals` is False, no signal handlers are installed.
    `wandb` is the Weights & Biases project to copy the metrics to, or True for the default one.
    """
    if wandb:
        import_wandb(wandb)
    folder = paths.folder
    with config.activated(), contextlib.ExitStack() as stack:
        if config.offline and config.runner.evaluation_steps:
            stack.enter_context(paths.environment_code())
        trainer = build_trainer(config, paths)
        refuse_unread(trainer.config)
        # Before the lock, so that a refusal writes nothing.
        found = existing_run(folder, trainer.manifest, config.own_defaults) if folder else None
        if folder and not found:
            check_placing(folder, trainer.config, trainer.manifest, paths.behaviour_policy)
        print_header(trainer, [f"Output folder: {folder.root if folder else 'none yet'}", *trainer.header])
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
            trainer = build_trainer(config, paths)
    say(f"Finished {counted(store.manifest.iterations, 'iteration')} in {folder.root}")
    if not trainer.learns:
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


def print_header(trainer: Trainer, details: Sequence[str]) -> None:
    config, spec, compute = trainer.config, trainer.policy.spec, trainer.policy.compute
    platform = describe_platform(compute, {})
    cores = counted(platform.cores or 1, "core")
    unused_gpu = find_gpus().note if jax.default_backend() == "cpu" else None
    values = {name: getattr(config.environment, name) for name in ATARI_OPTIONS}
    options = [f"{name} {value}" for name, value in values.items() if value is not None]
    notes = [*trainer.notes, atari_note(spec), unused_gpu, compute.note, *config.notes]
    lines = [
        f"Game: {spec.game}   Sticky actions: {on_or_off(spec.sticky_probability)}   "
        f"Agent: {config.agent.name}   Seed: {config.runner.seed}"
        + ("" if "Runner.seed" in config.given.values else " (the default: pass --seed for another run)"),
        f"Options: {', '.join(options)}" if options else "",
        f"Device: {platform.device} ({cores})   Compute path: {platform.compute_path}",
        *details,
        *(f"Note: {note}" for note in notes if note),
    ]
    say("\n".join(filter(None, lines)))
