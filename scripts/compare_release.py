"""Checks that the working tree keeps the promises of a release: compare_release.py 2af693c

It has six parts, and exits with 1 if any of them finds a difference.

  names    Every public function, class, argument, command and flag of the release is still there.
  configs  The release's gin files and gin names, old ones included, still mean the same settings.
  bytes    A small matrix of runs writes the same shards, and to within rounding the same weights and losses.
  resume   The release's unfinished runs continue to that same result.
  reading  Seeded batches, sequences, subsets and episodes are the same bytes, however the data is opened.
  playing  Evaluation, collecting, PQN and random play give the same scores and shards.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from release import configs, matrix, names, playing, reading

HERE = Path(__file__).absolute().parent


@dataclass(frozen=True)
class Tree:
    """A version of batch_rl. Its code runs in other processes, in a folder that both versions share."""

    source: Path
    scratch: Path

    def ask(self, question: str, argument: Any = None, module: str = "probe") -> Any:
        """Calls a function of a module in release/ with this version imported."""
        result = subprocess.run(
            [sys.executable, "-m", f"release.{module}", question, self.source],
            input=json.dumps(argument),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (self.source, HERE)))},
            cwd=self.scratch,
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            sys.exit(f"Asking {self.source} for its {question} failed:\n{result.stderr}")
        return json.loads(result.stdout)

    def run(self, commands: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
        """Runs commands of the form [module, *flags]. Returns the `status` and `output` of each."""
        return self.ask("results", commands)

    def run_or_exit(self, commands: dict[str, list[str]]) -> dict[str, str]:
        """Runs commands that must succeed. Returns the output of each."""
        results = self.run(commands)
        for name, result in results.items():
            if result["status"]:
                sys.exit(f"The run '{name}' failed with {self.source}:\n{result['output']}")
        return {name: result["output"] for name, result in results.items()}


Finding = tuple[str, list[str]]  # What was checked, and the problems with it.


def check_names(release: Tree, current: Tree) -> Iterator[Finding]:
    old, new = release.ask("names"), current.ask("names")
    yield f"{len(old)} functions, classes and attributes", names.broken_calls(old, new)
    old, new = release.ask("flags"), current.ask("flags")
    yield f"{sum(map(len, old.values()))} flags of {len(old)} commands", names.broken_flags(old, new)


def check_configs(release: Tree, current: Tree) -> Iterator[Finding]:
    commands = configs.dry_runs(release.source, release.scratch)
    release.run_or_exit({"data": configs.DATA_COMMAND})
    old = release.run(commands)
    yield f"{len(old)} configs", configs.changed(old, current.run(commands))
    # A printed config spells out every gin name that its run has.
    spelt = configs.spelt_out(commands, old, release.scratch)
    yield (
        f"the same with all {len(configs.names(old))} gin names spelt out",
        configs.changed(old, current.run(spelt)),
    )


def check_runs(release: Tree, current: Tree, parts: list[str]) -> Iterator[Finding]:
    release.run_or_exit(matrix.commands("release"))
    if "bytes" in parts:
        current.run_or_exit(matrix.commands("current"))
        yield from matrix.compare(release.scratch, "current", "bytes")
    if "resume" in parts:
        release.run_or_exit(matrix.commands("resumed", unfinished=True))
        current.run_or_exit(matrix.commands("resumed"))
        yield from matrix.compare(release.scratch, "resumed", "resume")


def check_reading(release: Tree, current: Tree) -> Iterator[Finding]:
    release.run_or_exit({"played": reading.PLAY_COMMAND})
    release.ask("write", module="reading")
    yield from reading.compare(*(tree.ask("checksums", module="reading") for tree in (release, current)))


def check_playing(release: Tree, current: Tree) -> Iterator[Finding]:
    release.run_or_exit(playing.policy_commands())
    cases, trees = playing.cases(release.source), {"played-then": release, "played-now": current}
    printed = {folder: tree.run_or_exit(playing.commands(folder, cases)) for folder, tree in trees.items()}
    for name in cases:
        yield playing.compare(release.scratch, name, {folder: printed[folder][name] for folder in trees})


def main() -> int:
    everything = ["names", "configs", "bytes", "resume", "reading", "playing"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit", help="the release")
    parser.add_argument("--parts", nargs="+", choices=everything, default=everything)
    flags = parser.parse_args()
    checkout = subprocess.run(
        [HERE / "checkout.sh", flags.commit],
        env={**os.environ, "PYTHON": sys.executable},
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if checkout.returncode:
        return 1
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        trees = Tree(Path(checkout.stdout.strip()), Path(scratch)), Tree(HERE.parent, Path(scratch))
        checks = [
            check_names(*trees) if "names" in flags.parts else (),
            check_configs(*trees) if "configs" in flags.parts else (),
            check_runs(*trees, flags.parts) if {"bytes", "resume"} & set(flags.parts) else (),
            check_reading(*trees) if "reading" in flags.parts else (),
            check_playing(*trees) if "playing" in flags.parts else (),
        ]
        for subject, problems in (finding for check in checks for finding in check):
            print(f"{'DIFFERENT' if problems else 'same':10}{subject}", *problems, sep="\n    ", flush=True)
            failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
