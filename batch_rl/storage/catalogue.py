"""The catalogue: the datasets that ship inside the package. Each is a compact run, in a folder that has its name."""

import re
from pathlib import Path

from batch_rl.errors import UserError, closest

CATALOGUE = Path(__file__).parents[1] / "catalogue"
RECIPE = "recipe.json"  # Each dataset's record of how it was made.

_NAME = re.compile(r"(?P<game>[a-z_ -]+?)[-_](?P<kind>expert|best|medium|mixed|random)(?P<rest>[-_].+)?")
_LIST = "`batch-rl datasets` lists the names."


def catalogue_names() -> list[str]:
    return sorted(path.parent.name for path in CATALOGUE.glob("[!.]*/manifest.json"))


def is_catalogue(folder: Path) -> bool:
    return folder.name == CATALOGUE.name and folder.resolve() == CATALOGUE.resolve()


def catalogue_name(folder: Path) -> str | None:
    """Returns the name of the dataset in this folder, or None if that is not one of the catalogue's."""
    return real.name if is_catalogue((real := folder.resolve()).parent) else None


def find_in_catalogue(typed: str) -> Path | None:
    """Returns the folder of the dataset with this name, or None if the text is not like a dataset's name.

    Capitals and the marks between words do not matter. A name that comes close to one raises UserError.
    """
    text, names = typed.strip().lower(), {_letters(name): name for name in catalogue_names()}
    if not re.fullmatch(r"[\w -]+", text):
        return None
    if name := names.get(_letters(text)):
        return CATALOGUE / name
    if parts := _NAME.fullmatch(text):
        raise UserError(
            _why_not(typed, _letters(parts["game"]), parts["kind"], _letters(parts["rest"] or ""))
        )
    near = closest(text, names.values())
    if own := [near] if near else _of_game(_letters(text)):
        raise UserError(f"There is no folder or dataset called {typed}. Did you mean {' or '.join(own)}?")
    return None


def _letters(text: str) -> str:
    return re.sub(r"[_ -]", "", text)


def _of_game(game: str) -> list[str]:
    return [name for name in catalogue_names() if name.partition("-")[0] == game]


def _why_not(typed: str, game: str, kind: str, rest: str) -> str:
    """Says why there is no dataset of this name, and which to take."""
    own, sticky = _of_game(game), "-nosticky" if rest == "nosticky" else ""
    kinds = ("expert", "best") if kind in ("expert", "best") else (kind,)
    ours = next((name for name in own for one in kinds if name == f"{game}-{one}{sticky}"), None)
    if kind in ("expert", "medium", "mixed") and re.fullmatch(r"v\d", rest):
        return (
            f"{typed} is d4rl-atari's name for a part of the 2019 DQN Replay Dataset, which batch_rl does not have. "
            + (f"Its own {ours} is of the same game, but" if ours else f"{_LIST} That data is its own:")
            + " another agent played it, so scores on it do not compare with published ones."
        )
    missing = f"There is no folder or dataset called {typed}."
    if ours and kind == "expert" and "-best" in ours:
        return f"{missing} The best play of that game falls short of the 2019 agent's, and is called {ours}."
    if own:
        return f"{missing} That game has {', '.join(own)}."
    near = closest(typed, catalogue_names())
    return f"{missing} Did you mean {near}?" if near else f"{missing} {_LIST}"
