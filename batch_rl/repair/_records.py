"""Plans what to do about the files that describe a run besides its manifest: its policies, config and metrics."""

from functools import partial

from batch_rl.config.text import gin_text, split_gin_text
from batch_rl.console.wording import numbered
from batch_rl.repair._manifest import config_text, whole_policies
from batch_rl.repair._plan import RESUME, Plan
from batch_rl.repair.verify import policy_faults
from batch_rl.runs.survey import newest_checkpoint
from batch_rl.storage.files import FileError
from batch_rl.storage.layout import iteration_of
from batch_rl.storage.metrics_file import read_metrics, write_metrics


def mend_policies(plan: Plan) -> None:
    folder, manifest = plan.folder, plan.manifest
    if not (plan.trained or folder.policies.exists()):
        return
    faults = [error for error in policy_faults((folder, manifest)) if isinstance(error, FileError)]
    if damaged := [error for error in faults if not error.missing]:
        plan.add(plan.cause(damaged), "Set it aside.", plan.set_aside, [error.path for error in damaged])
    older = [e for e in faults if not plan.trained or iteration_of(e.path) < manifest.iterations - 1]
    if len(older) < len(faults):
        last = folder.policy(manifest.iterations - 1)
        plan.notes += [f"The next resume saves {last.name} again.", RESUME]
    if older and plan.drop_lost:
        earlier = folder.given_up.read_bytes() if folder.given_up.exists() else b""
        names = earlier + "".join(f"{error.path.name}\n" for error in older).encode()
        action = f"List what is lost in {folder.given_up.name}, so that `verify` stops asking for it."
        plan.add(plan.cause(older), action, plan.write, {folder.given_up: names})
    elif older:
        which = numbered("iteration", (iteration_of(error.path) for error in older))
        plan.notes.append(
            f"Only a copy can bring back the policy of {which}. The run does not need it. To give it up, "
            f"run: {plan.drop_command}"
        )


def mend_config_and_metrics(plan: Plan) -> None:
    folder, manifest = plan.folder, plan.manifest
    text = config_text(folder)
    # Only a file that has lost its end is replaced. Other edits are the user's own.
    if next(reversed(manifest.settings)) not in split_gin_text(text)[1]:
        policy = next(whole_policies(folder), None)
        imports = split_gin_text(policy.config_text if policy else text)[0]
        config = gin_text(imports, manifest.settings).encode()
        found = f"{folder.config} is {'cut short' if folder.config.exists() else 'missing'}."
        plan.add(found, "Write it again from the manifest.", plan.write, {folder.config: config})

    checkpoint = newest_checkpoint(folder, manifest, manifest.iterations)
    lines = {line["iteration"]: line for line in read_metrics(folder)}
    saved = checkpoint.record.earlier_metrics if checkpoint else ()
    if copies := {line["iteration"]: line for line in saved if line["iteration"] not in lines}:
        found = f"{folder.metrics} lacks {numbered('iteration', copies)}."
        whole = [line for _, line in sorted({**copies, **lines}.items())]
        plan.add(found, "Restore the lines from the checkpoint.", partial(write_metrics, folder), whole)
    if lacking := set(range(manifest.iterations - 1)) - set(lines) - set(copies):
        which = numbered("iteration", lacking)
        plan.unknown.append(f"the metrics of {which}, which TensorBoard's events may still have")
    if manifest.iterations and manifest.iterations - 1 not in lines:
        plan.notes += ["The next resume reports the last iteration again.", RESUME]
