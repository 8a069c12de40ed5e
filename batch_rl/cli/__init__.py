"""`batch-rl`: each command's flags, and what it prints. The work is done in the other packages."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

from batch_rl.console.parser import Parser
from batch_rl.console.progress import ProgressBar
from batch_rl.errors import UserError, suggest
from batch_rl.program import run_program
from batch_rl.system.machine import library_versions

__all__ = ["main"]

# Each is a module with `add_flags` and `run`, imported only when it is used.
COMMANDS = {
    "datasets": "list the datasets that come with batch_rl",
    "train": "train one agent online, and log every step",
    "train-offline": "train one agent on logged data",
    "launch": "train games x seeds, on this machine or on Slurm",
    "status": "show the state of every run under a folder",
    "inspect": "show a dataset's settings, size and returns",
    "verify": "check a dataset's checksums and invariants",
    "repair": "mend a run that has lost files, or was restored from a backup",
    "report": "compare runs: an HTML page, and tables and figures for a paper",
    "evaluate": "score a saved policy",
    "collect": "log a dataset from a saved policy",
    "render": "replay an episode into a colour GIF or MP4",
    "rebuild": "restore observation files from the sidecars",
    "derive": "write the same play with other frames, in colour, or with RAM",
    "export": "publish a dataset without frames, or write it in another tool's format",
    "pull": "download a published dataset, and rebuild its frames",
    "import": "turn data in the 2019 layout into a run folder",
    "bench": "measure this machine's speed, and project a whole run",
}
_ENTRY_POINTS = {"train": "batch_rl.baselines.train", "train-offline": "batch_rl.fixed_replay.train"}
_USAGE = "\n".join(
    [
        "usage: batch-rl COMMAND [--help] ..., or batch-rl --version\n",
        *(f"  {name:15}{summary}" for name, summary in COMMANDS.items()),
    ]
)


def load_command(name: str) -> ModuleType:
    """Imports the module of one of `COMMANDS`."""
    return importlib.import_module(_ENTRY_POINTS.get(name, f"batch_rl.cli._{name}"))


def _dispatch(argv: Sequence[str]) -> int | None:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_USAGE)
        return 0 if argv else 2
    name = argv[0]
    if name == "--version":
        print(", ".join(f"{library} {version}" for library, version in library_versions().items()))
        return 0
    if name not in COMMANDS:
        raise UserError(f"Unknown command '{name}'.{suggest(name, COMMANDS)} See batch-rl --help.")
    command = load_command(name)
    parser = Parser(prog=f"batch-rl {name}", description=command.__doc__)
    command.add_flags(parser)
    with ProgressBar():
        return command.run(parser.parse_args(argv[1:]))


def main() -> None:
    run_program(lambda: _dispatch(sys.argv[1:]))
