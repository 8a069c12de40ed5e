"""Describes what is wrong with a run's files, in one line for each cause, however many files that affects."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from batch_rl.console.wording import counted, numbered
from batch_rl.errors import UserError
from batch_rl.storage.files import FileError, command_for, damaged
from batch_rl.storage.layout import SHARD_FIELDS, RunFolder, iteration_of

_LOOKALIKE = re.compile(rf".*?({'|'.join(SHARD_FIELDS)})_ckpt\.(\d+)(?:\D.*)?", re.IGNORECASE)
_NAMED = 4  # Up to this many files of a kind get a line each.


def lookalikes(folder: RunFolder) -> dict[Path, Path]:
    """Maps each missing shard file to a file with nearly its name. Many copying tools turn `$` into `_` or drop it."""
    found = {}
    for path in sorted(folder.replay_logs.iterdir()) if folder.replay_logs.is_dir() else ():
        if match := _LOOKALIKE.fullmatch(path.name):
            meant = folder.shard_file(match[1].lower(), int(match[2]))
            if meant != path and not meant.exists():
                found[meant] = path
    return found


def missing_errors(paths: Iterable[Path]) -> list[UserError]:
    return [damaged(path, FileNotFoundError()) for path in paths]


def unlisted_error(folder: RunFolder, listed: int) -> UserError | None:
    """Returns an error if the folder has files of more iterations than a crash can explain, and otherwise None.

    `listed` is the number of iterations in the manifest. A crash leaves unlisted files of only the next one.
    """
    unlisted = {iteration for iteration, _ in folder.iteration_files() if iteration >= listed}
    if unlisted <= {listed}:
        return None
    return UserError(
        f"{folder.root} holds files of {numbered('iteration', unlisted)}, which its manifest does not list. "
        f"The manifest may be from an older backup. To list them again, run: {command_for('repair', folder)}"
    )


def by_cause(folder: RunFolder, errors: Sequence[UserError], *, advice: bool = True) -> list[str]:
    """Returns a line per cause. Each names the files and, with `advice`, the way to mend them."""
    files = list({error.path: error for error in errors if isinstance(error, FileError)}.values())
    others = lookalikes(folder) if files else {}
    found = []  # Causes, and their fixes.
    if renamed := [error.path for error in files if error.path in others]:
        cause = (
            f"A copy has renamed {counted(len(renamed), 'shard file')} of {folder.root}: "
            f"{renamed[0].name} is called {others[renamed[0]].name}."
        )
        found.append((cause, f"To name them back, run: {command_for('repair', folder)}"))
    groups: dict[tuple[str, bool], list[FileError]] = {}
    for error in files:
        if error.path not in others:
            in_shard = error.path.parent in (folder.replay_logs, folder.meta)
            kind = "shard" if in_shard else error.path.name.split(".")[0]
            groups.setdefault((kind, error.missing), []).append(error)
    for (kind, missing), group in groups.items():
        if len(group) <= _NAMED:
            found += [(error.cause, error.fix) for error in group]
            continue
        example = next((error for error in group if "observation_ckpt" not in error.path.name), group[0])
        cause = (
            f"{folder.root} has {len(group):,} {'missing' if missing else 'damaged'} {kind} files, in "
            f"{numbered('iteration', (iteration_of(error.path) for error in group))}, such as {example.path.name}."
        )
        found.append((cause, example.fix.replace("Restore it", "Restore them")))
    rest = [str(error) for error in errors if not isinstance(error, FileError)]
    if len(rest) > _NAMED + 1:
        rest[_NAMED:] = [f"There are {len(rest) - _NAMED:,} more faults like these."]
    return [*(f"{cause} {fix}" if advice else cause for cause, fix in found), *rest]
