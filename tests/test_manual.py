"""The manual agrees with the code: its links, its commands' flags, and its gin names."""

import ast
import importlib.metadata
import re
import runpy
import shlex

import pytest
from helpers import REPOSITORY, run

from batch_rl.agents.parts import PARTS
from batch_rl.cli import load_command
from batch_rl.config._catalog import SETTINGS, parameters
from batch_rl.console.parser import Parser

PAGES = {
    path.relative_to(REPOSITORY).as_posix(): path.read_text()
    for pattern in ("*.md", "docs/*.md")
    for path in sorted(REPOSITORY.glob(pattern))
}
GIN_NAMES = {f"{owner}.{name}": p for owner in (*SETTINGS, *PARTS) for name, p in parameters(owner).items()}


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.S)


def anchors(text):
    titles = re.findall(r"^#+ (.*)", prose(text), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(PAGES[page])):
        file, _, anchor = link.partition("#")
        target = (REPOSITORY / page).parent / file if file else REPOSITORY / page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert [
        page for page in PAGES if page.startswith("docs/") and f"({page})" not in PAGES["README.md"]
    ] == []


def test_every_command_has_flags_that_exist():
    scripts = [script for text in PAGES.values() for script in re.findall(r"```sh\n(.*?)```", text, re.S)]
    lines = re.findall(r"^batch-rl .*", "".join(scripts).replace("\\\n", ""), re.M)
    # The shell expands the braces and drops the comments.
    echo = "batch-rl() { printf '%q ' \"$@\"; echo; }\n"
    commands = run(["bash", "-c", echo + "\n".join(lines)]).stdout.splitlines()
    assert len(commands) == len(lines) > 30
    for name, *arguments in map(shlex.split, commands):
        parser = Parser(prog=f"batch-rl {name}")
        load_command(name).add_flags(parser)
        parser.parse_args(arguments)


def test_the_page_of_flags_is_current():
    written = runpy.run_path(str(REPOSITORY / "scripts/write_flags.py"))["page"]()
    assert PAGES["docs/flags.md"] == written, "Run: python scripts/write_flags.py"


def test_the_page_of_settings_has_every_name_and_default():
    rows = re.findall(r"^\| `(\w+\.\w+)` \| `(.*?)` \|", PAGES["docs/settings.md"], re.M)
    documented = {name: PARTS[text[1:]] if text[0] == "@" else ast.literal_eval(text) for name, text in rows}
    documented |= {
        name: (128, 128) for name in GIN_NAMES if name.endswith(".hidden_sizes")
    }  # A sentence has these.
    assert documented == {name: parameter.default for name, parameter in GIN_NAMES.items()}


@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/migrating.md"])  # It has old names.
def test_gin_names_exist(page):
    named = re.findall(rf"\b(?:{'|'.join((*SETTINGS, *PARTS))})\.[a-z_0-9]+\b", PAGES[page])
    assert set(named) - GIN_NAMES.keys() == set()


def test_every_shipped_config_is_described():
    text = PAGES["docs/agents.md"] + PAGES["docs/settings.md"]
    assert [path for path in (REPOSITORY / "configs").rglob("*.gin") if f"{path.name}`" not in text] == []


def test_the_version_is_the_same_everywhere():
    version = importlib.metadata.version("batch_rl")
    assert f"\nversion: {version}\n" in (REPOSITORY / "CITATION.cff").read_text()
    assert re.search(r"^## (.*)", PAGES["CHANGELOG.md"], re.M)[1] == version
