"""Refuses a new run that takes its game or seed by default, where its folder shows that another was meant."""

import contextlib
import os
import re
from pathlib import Path

from batch_rl.config.settings import Config
from batch_rl.envs.games import rom_ids
from batch_rl.errors import UserError
from batch_rl.runs.policies import SavedPolicy, load_policy
from batch_rl.storage.catalogue import catalogue_names
from batch_rl.storage.copies import origin
from batch_rl.storage.discovery import subfolders
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, read_manifest

_NAMES_READ = 3  # Of the path's last names, as in GAME/AGENT/SEED.
_LONGEST_GAME = 3  # Words, as in name_this_game.
_SEED = re.compile(r"(?<![a-z])seed[\W_]?(\d+)")
# Only in the folder's own name: 3, run_3, s3 or Breakout-3. Longer numbers are dates and job ids.
_NUMBER = re.compile(r"(?:(?P<stem>.*?)[\W_]?)(?<![\d.])(?P<number>\d{1,6})")
# The number in a folder's own name of one word, as in job_7, or a folder above it that is only a number.
_SERIES = re.compile(r"(?<=/)(?P<word>[^\W\d_]*)[_-]?\d+$|(?<=/)\d+(?=/[^/]*$)")


def games_named(path: Path, names_read: int = _NAMES_READ) -> list[str]:
    """Returns the games that the end of a path names, as in data/Breakout/3 or runs/ms_pacman_dqn."""
    known = {name.lower(): name for name in rom_ids() if name != "Et"}  # That is also a word.
    home, found = os.path.expanduser("~"), []
    path = path.relative_to(home) if path.is_relative_to(home) else path  # A user may be called phoenix.
    for name in reversed(path.parts[-names_read:]):
        words = re.findall(r"[a-z]+", re.sub("noframeskip|deterministic", " ", name.lower()))
        spans = ("".join(words[i : i + n]) for i in range(len(words)) for n in range(1, _LONGEST_GAME + 1))
        found += [known[span] for span in spans if span in known]
    return list(dict.fromkeys(found))


def seed_named(path: Path) -> int | None:
    """Returns the seed that the end of a path names, as in data/Breakout/3 or seed_3/Breakout, or None."""
    for name in reversed(path.parts[-_NAMES_READ:]):
        if match := _SEED.search(name.lower()):
            return int(match[1])
    if match := _NUMBER.fullmatch(path.name.lower()):
        stem = re.sub(r"[\W_]", "", match["stem"])
        if stem in ("", "run", "s") or stem in map(str.lower, rom_ids()):
            return int(match["number"])
    return None


def check_seed(folder: RunFolder, default: int, parents: list[int | None], flag: str = "--seed") -> None:
    """Refuses a folder that names another seed than `default`.

    A folder may also carry the seed of the one run that it learns or collects from. `parents` has those runs' seeds.
    """
    named = seed_named(folder.root)
    if named not in (None, default) and parents != [named]:
        raise UserError(
            f"{folder.root} names the seed {named}, but the run would have seed {default}. "
            f"Pass {flag}={named}, or {flag}={default} if you mean that."
        )


def check_placing(
    folder: RunFolder, config: Config, manifest: Manifest, policy: SavedPolicy | None = None
) -> None:
    """Checks a new run's folder against the game and seed that no flag has chosen."""
    spec, given, problems = manifest.environment, config.given, []
    # Against a game that the user's own file has chosen, only GAME/SEED and the like count.
    names_read = 2 if "Environment.game_name" in given.deliberate else _NAMES_READ
    games = games_named(folder.root, names_read) if spec.kind == "atari" else []
    parents = manifest.data_runs if manifest.offline else []
    expected = {spec.game, *(game for run in parents for game in games_named(Path(run.path)))}
    if games and expected.isdisjoint(games) and not given.is_typed("Environment.game_name"):
        fix = "Name its data with --replay_dir" if config.offline else f"Pass --game={games[0]}"
        problems.append(
            f"{folder.root} names {games[0]}, but the run would be of {spec.game}. {fix}, or pass "
            f"--game={spec.game} if you mean that."
        )
    if not given.is_typed("Runner.seed"):
        # Nobody names a folder for the seed of a dataset that has a name.
        shipped = catalogue_names()
        seeds = [None if run.path in shipped else run.seed for run in parents]
        if path := config.runner.behaviour_policy:
            seeds = [int((policy or load_policy(path)).settings["Runner.seed"])]
        try:
            check_seed(folder, config.runner.seed, seeds)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))
    check_not_a_copy(folder, config, manifest)


def check_not_a_copy(folder: RunFolder, config: Config, manifest: Manifest) -> str | None:
    """Looks beside a new run whose seed no flag has chosen, for one that began earlier with the same settings.

    Numbered folders, such as job_7 and job_8, are meant as several seeds, so that is refused. For
    any other, it returns a warning, since a copy is also how one checks that a run repeats.
    """
    if config.resumes or config.given.is_typed("Runner.seed"):
        return None
    root, warning = folder.root, None
    beside = [*subfolders(root.parent), *(other / root.name for other in subfolders(root.parent.parent))]
    for other in (RunFolder(path) for path in beside if path != root):
        if _is_earlier_twin(other, folder, manifest):
            warning = (
                f"{other.root} has these settings and the same seed, so this run would be a copy of it. "
                f"Give each run a seed of its own, such as --seed=1, or pass --seed={manifest.seed} for a copy."
            )
            if _SERIES.sub(r"\g<word>", str(root)) == _SERIES.sub(r"\g<word>", str(other.root)):
                raise UserError(warning)
    return warning


def _is_earlier_twin(other: RunFolder, folder: RunFolder, manifest: Manifest) -> bool:
    with contextlib.suppress(OSError, UserError):
        found = read_manifest(other) if other.manifest.exists() else None
        if found and found.settings == manifest.settings and origin(found) == origin(manifest):
            return not folder.config.exists() or _began(other) < _began(folder)
    return False


def _began(folder: RunFolder) -> tuple[int, Path]:
    return folder.config.stat().st_mtime_ns, folder.root
