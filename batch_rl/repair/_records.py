"""Plans what to do about the files that describe a run: its manifest, policies, config and metrics."""

from batch_rl.config.text import gin_text, split_gin_text
from batch_rl.console.wording import counted, numbered
from batch_rl.errors import UserError
from batch_rl.repair._files import replace_file
from batch_rl.repair._manifest import (
    best_copy,
    config_text,
    from_settings,
    whole_policies,
    with_unlisted,
)
from batch_rl.repair._plan import RESUME, Plan
from batch_rl.repair.verify import policy_faults
from batch_rl.runs.metrics import write_metrics
from batch_rl.runs.survey import continues, newest_checkpoint
from batch_rl.storage.faults import unlisted_error
from batch_rl.storage.files import FileError, command_for
from batch_rl.storage.layout import iteration_of
from batch_rl.storage.manifest import Manifest, read_manifest
from batch_rl.storage.metrics_file import read_metrics


def find_manifest(plan: Plan) -> Manifest | None:
    folder, listed = plan.folder, None
    found = "The manifest does not list all that the run has finished."
    try:
        listed = read_manifest(folder)
    except FileError as error:
        found = error.cause
    manifest, origin = best_copy(plan.view, listed), "from the copy that the run holds"
    if not manifest:
        files = folder.iteration_files()
        try:
            manifest, origin = from_settings(folder, plan.unknown), "from the run's settings and files"
        except UserError:
            if any(iteration for iteration, _ in files):
                raise
            if leavings := [path for path in (folder.manifest, *(p for _, p in files)) if path.exists()]:
                plan.add(
                    f"{found} The run has got no further than its first iteration, and nothing says its settings.",
                    "Set its files aside, so that it can start again.",
                    plan.set_aside(leavings),
                )
            return None
    copied = manifest.iterations
    if manifest is not listed or unlisted_error(folder, copied):
        manifest = with_unlisted(plan.view, manifest, plan.drop_lost, plan.unknown)
    if manifest.shards and manifest.shards[-1].index >= copied:
        span = numbered("shard", range(copied, manifest.iterations))
        plan.unknown.append(f"the checksums that {span} first had. The files are whole, and fit each other")
    if listed and not continues(manifest, listed):
        found = "The manifest is another run's."
    if manifest != listed:
        action = f"Rebuild the manifest {origin}, with {counted(manifest.iterations, 'iteration')}."
        plan.add(found, action, plan.write_manifest(manifest))
    return manifest


def mend_policies(plan: Plan) -> None:
    folder, manifest = plan.folder, plan.manifest
    if not (plan.trained or folder.policies.exists()):
        return
    faults = [error for error in policy_faults((folder, manifest)) if isinstance(error, FileError)]
    if damaged := [error for error in faults if not error.missing]:
        plan.add(plan.cause(damaged), "Set it aside.", plan.set_aside(error.path for error in damaged))
    older = [e for e in faults if not plan.trained or iteration_of(e.path) < manifest.iterations - 1]
    if len(older) < len(faults):
        plan.notes += [
            f"The next resume saves {folder.policy(manifest.iterations - 1).name} again.",
            RESUME,
        ]
    if older and plan.drop_lost:
        earlier = folder.given_up.read_bytes() if folder.given_up.exists() else b""
        names = earlier + "".join(f"{error.path.name}\n" for error in older).encode()
        plan.add(
            plan.cause(older),
            f"List what is lost in {folder.given_up.name}, so that `verify` stops asking for it.",
            lambda: replace_file(folder, folder.given_up, names),
        )
    elif older:
        which = numbered("iteration", (iteration_of(error.path) for error in older))
        plan.notes.append(
            f"Only a copy can bring back the policy of {which}. The run does not need it. To give it up, "
            f"run: {command_for('repair', folder, '--drop_lost')}"
        )


def mend_config_and_metrics(plan: Plan) -> None:
    folder, manifest = plan.folder, plan.manifest
    text = config_text(folder)
    # Only a file that has lost its end is replaced. Other edits are the user's own.
    if next(reversed(manifest.settings)) not in split_gin_text(text)[1]:
        policy = next(whole_policies(folder), None)
        imports = split_gin_text(policy.config_text if policy else text)[0]
        config = gin_text(imports, manifest.settings).encode()
        plan.add(
            f"{folder.config} is {'cut short' if folder.config.exists() else 'missing'}.",
            "Write it again from the manifest.",
            lambda: replace_file(folder, folder.config, config),
        )

    checkpoint = newest_checkpoint(folder, manifest, manifest.iterations)
    lines = {line["iteration"]: line for line in read_metrics(folder)}
    if copies := {
        m["iteration"]: m
        for m in (checkpoint.record.earlier_metrics if checkpoint else ())
        if m["iteration"] not in lines
    }:
        plan.add(
            f"{folder.metrics} lacks {numbered('iteration', copies)}.",
            "Restore the lines from the checkpoint.",
            lambda: write_metrics(folder, [line for _, line in sorted({**copies, **lines}.items())]),
        )
    if lacking := set(range(manifest.iterations - 1)) - set(lines) - set(copies):
        plan.unknown.append(
            f"the metrics of {numbered('iteration', lacking)}, which TensorBoard's events may still have"
        )
    if manifest.iterations and manifest.iterations - 1 not in lines:
        plan.notes += ["The next resume reports the last iteration again.", RESUME]
