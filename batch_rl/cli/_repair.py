"""Mends the runs under PATH: a lost manifest, renamed or lost shard files, a restored backup. It deletes nothing."""

import argparse

from batch_rl.config.flags import add_trust_flag
from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.console.wording import plain
from batch_rl.errors import UserError
from batch_rl.repair import Plan, repair_run
from batch_rl.storage.catalogue import catalogue_name
from batch_rl.storage.discovery import survey_runs
from batch_rl.storage.layout import RunFolder


def add_flags(parser: Parser) -> None:
    parser.argument("path", "PATH", "a run, a game's folder, or a root of games")
    parser.switch("--dry_run", "say what would be done, and change nothing")
    parser.switch(
        "--drop_lost",
        "go on without broken shards, and from the newest checkpoint, instead of making what was lost again",
    )
    add_trust_flag(parser)


def run(flags: argparse.Namespace) -> int:
    return max(_repair(folder, flags) for folder in survey_runs(flags.path))


def _repair(folder: RunFolder, flags: argparse.Namespace) -> int:
    try:
        if name := catalogue_name(folder.root):
            raise UserError(
                f"{name} is a part of batch_rl. If `batch-rl verify` finds it damaged, install batch_rl again."
            )
        plan = repair_run(
            folder,
            flags.path,
            dry_run=flags.dry_run,
            drop_lost=flags.drop_lost,
            trust=flags.trust,
            on_plan=lambda plan: say("\n".join(map(plain, _lines(folder, plan)))),
        )
    except UserError as error:  # One run that cannot be mended should not hold up the others.
        say(f"Error: {plain(error)}", error=True)
        return 1
    if plan.steps:
        aside = f" Files that were in the way are in {folder.set_aside}." if folder.set_aside.exists() else ""
        say("This was a dry run, and changed nothing." if flags.dry_run else plain(f"Done.{aside}"))
    return int(bool(plan.lost))


def _lines(folder: RunFolder, plan: Plan) -> list[str]:
    lines = []
    for step in plan.steps:
        if step.found:
            lines.append(f"  Found:    {step.found}")
        lines.append(f"  To do:    {step.action}")
    lines += [f"  Unknown:  {text[0].upper()}{text[1:]}." for text in plan.unknown]
    lines += [f"  Lost:     {text}" for text in plan.lost]
    lines += [f"  Note:     {text}" for text in reversed(dict.fromkeys(reversed(plan.notes)))]
    return [f"{folder.root}:{'' if lines else ' nothing to repair'}", *lines]
