"""The datasets that ship: their bytes are fixed, they are what their names say, and the manual's figures are theirs."""

import hashlib
import json
import os
import re
import sys

import numpy as np
import pytest
from helpers import OTHER_ALE, REPOSITORY, digests, run

import batch_rl
from batch_rl.report._scales import published_scores
from batch_rl.storage.catalogue import CATALOGUE, RECIPE, catalogue_names

NAMES = catalogue_names()
LINES = json.loads((REPOSITORY / "benchmarks/lines.json").read_text())
PLAY_THE_SHORTEST = """
import sys, batch_rl
for name in sys.argv[1:]:
    min(batch_rl.load(name).episodes, key=len).observations
"""


def mean_return(name):
    return batch_rl.load(name).returns.mean()


def test_no_name_goes_and_no_byte_changes():
    """A new dataset adds a line to the fixture. No line of it may ever change."""
    found = {
        name: hashlib.sha256(
            json.dumps(sorted(digests(CATALOGUE / name, "**/*").items())).encode()
        ).hexdigest()
        for name in NAMES
    }
    assert found == json.loads((REPOSITORY / "tests/fixtures/catalogue.json").read_text())


def test_a_built_package_has_every_file_and_they_take_at_most_30_mb(tmp_path):
    build = ["egg_info", f"--egg-base={tmp_path}", "build_py", f"--build-lib={tmp_path}"]
    result = run([sys.executable, "setup.py", *build], cwd=REPOSITORY)
    assert result.returncode == 0, result.stderr
    files = digests(tmp_path / "batch_rl/catalogue", "**/*")
    assert files == digests(CATALOGUE, "**/*")
    assert sum((CATALOGUE / name).stat().st_size for name in files) <= 30e6


@pytest.mark.parametrize("name", NAMES)
def test_a_dataset_is_what_its_name_says(name):
    data, (game, kind, *plain) = batch_rl.load(name), name.split("-")
    spec, mean = data.environment, data.returns.mean()
    assert (spec.game.lower(), spec.sticky_probability, spec.noop_max) == (
        (game, 0, 30) if plain else (game, 0.25, 0)
    )
    assert 500_000 <= data.num_steps <= 530_000
    assert len({episode.actions.tobytes() for episode in data.episodes}) == data.num_episodes
    stages = json.loads((CATALOGUE / name / RECIPE).read_text())["played"]
    assert sum(stage["steps"] for stage in stages) == data.num_steps
    if kind in ("expert", "best"):
        assert (mean >= LINES[spec.game]["line"]) == (kind == "expert")
        return
    (best,) = {name.replace(kind, top) for top in ("expert", "best")} & set(NAMES)
    scale = [published_scores()[spec.game]["random"], mean_return(best)]
    if kind == "medium":
        assert 0.4 <= np.interp(mean, scale, [0, 1]) <= 0.6
    else:
        levels = np.interp([stage["mean_return"] for stage in stages], scale, [0, 1])
        assert levels[0] < 0.15 and levels.max() > 0.8 and ((levels > 0.25) & (levels < 0.75)).any()


@pytest.mark.slow
@pytest.mark.parametrize("other_ale", [False, True])
def test_episodes_play_again_to_their_checksums(other_ale, cache):
    if other_ale and not OTHER_ALE.exists():
        pytest.skip("needs the other ale-py that scripts/test.sh installs")
    names = [name for name in NAMES if "-mixed" in name]  # Each environment has one.
    paths = {"PYTHONPATH": str(OTHER_ALE)} if other_ale else {}
    result = run([sys.executable, "-c", PLAY_THE_SHORTEST, *names], env={**os.environ, **paths})
    assert result.returncode == 0, result.stderr
    assert len(list(cache.glob("shards/*/frames.*"))) == len(names)


def test_a_mixed_dataset_is_not_said_to_be_one_policys():
    with pytest.raises(batch_rl.UserError, match="saved policies played"):
        batch_rl.load("pong-mixed", subset="expert")


def test_the_manual_has_each_datasets_return():
    page, shown = (REPOSITORY / "docs/catalogue.md").read_text(), {}
    for start, end, cells in re.findall(r"^\| `(\w+)-\*(-nosticky|)` \|(.*)\|$", page, re.M):
        random, medium, mixed, top, line = (cell.strip().replace(",", "") for cell in cells.split("|"))
        top, _, remark = top.partition(" ")
        for kind, text in {"medium": medium, "mixed": mixed, "best" if remark else "expert": top}.items():
            shown[name := f"{start}-{kind}{end}"] = text
            assert float(text) == round(mean_return(name), len(text.partition(".")[2]))
        game = batch_rl.load(name).environment.game
        assert float(line) == LINES[game]["line"]
        assert float(random) == pytest.approx(published_scores()[game]["random"], abs=0.5)
    assert sorted(shown) == NAMES
