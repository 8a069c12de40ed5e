"""Lists the datasets that come with batch_rl. Every command that takes a dataset's folder also takes these names."""

import argparse
import json
from typing import NamedTuple

from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.console.table import table_lines
from batch_rl.console.wording import on_or_off
from batch_rl.storage import catalogue
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest


class _Entry(NamedTuple):
    name: str
    game: str
    steps: int
    episodes: int
    mean_return: float
    sticky_actions: bool


def add_flags(parser: Parser) -> None:
    parser.switch("--json", "print a list with a record per dataset")


def run(flags: argparse.Namespace) -> None:
    entries = list(map(_entry, catalogue.catalogue_names()))
    if flags.json:
        print(json.dumps([entry._asdict() for entry in entries], indent=1))
        return
    rows = [
        [
            e.name,
            e.game,
            f"{e.steps:,}",
            f"{e.episodes:,}",
            f"{e.mean_return:,.1f}",
            on_or_off(e.sticky_actions),
        ]
        for e in entries
    ]
    say("\n".join(table_lines([list(_Entry._fields), *rows], right=range(2, 5))))


def _entry(name: str) -> _Entry:
    manifest = read_manifest(RunFolder(catalogue.CATALOGUE / name))
    spec, episodes = manifest.environment, sum(shard.episodes for shard in manifest.shards)
    mean = sum(shard.mean_return * shard.episodes for shard in manifest.shards) / episodes
    return _Entry(name, spec.game, manifest.num_steps, episodes, mean, spec.sticky_probability > 0)
