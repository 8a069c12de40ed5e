"""Repairs a run: says what is wrong and what it will do, and then does it. It sets files aside, and deletes none."""

from collections.abc import Callable

from batch_rl.errors import UserError
from batch_rl.repair import _manifest, _records, _shards
from batch_rl.repair._plan import Plan
from batch_rl.runs.survey import is_kept_as_data
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock, busy_error, is_alive, read_status

__all__ = ["Plan", "repair_run"]


def repair_run(
    folder: RunFolder,
    named: PathLike,
    *,
    dry_run: bool,
    drop_lost: bool,
    trust: bool,
    on_plan: Callable[[Plan], None],
) -> Plan:
    """Plans a run's repair, shows the plan to `on_plan`, and carries it out unless this is a dry run.

    `named` is the folder that the user gave, whose code runs only with `trust`.
    """
    status = read_status(folder)
    if status and (status.unreadable or status.machine) and is_alive(status):
        raise busy_error(folder, status)
    # A sound run is left exactly as it is, so the lock is taken only once there is something to do. Taking it
    # removes what a killed command left staged.
    plan = Plan(folder, named, drop_lost=drop_lost, trust=trust)
    _fill(plan)
    on_plan(plan)
    if (plan.steps or any(folder.staging.glob("*"))) and not dry_run:
        if read_status(folder) != status:
            raise UserError(f"{folder.root} was resumed while it was being checked. Nothing was changed.")
        with RunLock(folder):
            for step in plan.steps:
                step.apply()
    return plan


def _fill(plan: Plan) -> None:
    """Finds what is wrong with the run, and decides what to do about each thing."""
    if not (manifest := _manifest.find_manifest(plan)):
        return
    plan.manifest = manifest
    plan.trained = bool(manifest.settings) and not is_kept_as_data(plan.folder, manifest)
    left = _shards.mend_shards(plan)
    if plan.drop_lost:
        _shards.drop(plan, left)
    else:
        _shards.redo(plan, left)
    if manifest.settings:
        _records.mend_policies(plan)
    if plan.trained:
        _records.mend_config_and_metrics(plan)
