"""Formats 1 and 2 become format 3 in memory, with every fact in its own field."""

import json
import os
import shutil

import pytest
from helpers import FIXTURES, cli, digests, manifest

from batch_rl import UserError, open_dataset
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import json_checksum, manifest_text, parse_manifest, read_manifest
from batch_rl.storage.provenance import (
    UNKNOWN_PLATFORM,
    DataRun,
    FirstWeights,
    FixedData,
    Original,
    Platform,
    Player,
)

STORED = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.rglob("manifest.json"))


def stored(name):
    return read_manifest(RunFolder(FIXTURES / name))


def with_platforms(name, *platforms, **changes):
    """Reads a stored manifest as if its release had written these platforms into its shards."""
    fields = {**manifest(FIXTURES / name), **changes}
    del fields["checksum"]
    for shard, platform in zip(fields["shards"], platforms, strict=True):
        shard["platform"] = platform
    return parse_manifest(json.dumps({**fields, "checksum": json_checksum(fields)}), FIXTURES / name)


@pytest.mark.parametrize("name", STORED)
def test_what_is_read_can_be_written_and_keeps_every_shard_and_setting(name):
    old, read = manifest(FIXTURES / name), stored(name)
    text = manifest_text(read)
    new = json.loads(text)
    assert parse_manifest(text, FIXTURES) == read and (old["format_version"] < 3 == new["format_version"])
    for key in ("agent", "seed", "num_envs", "missing", "planned_iterations", "iterations"):
        assert new[key] == old[key]
    assert old["settings"].items() <= new["settings"].items()  # Those that its release lacked are added.
    assert list(new["settings"])[-1:] == list(old["settings"])[-1:]  # By which `repair` tells a whole config.
    assert new["environment"] == {"mode": None, "difficulty": None, "noop_max": 0, **old["environment"]}
    for before, after in zip(old["shards"], new["shards"], strict=True):
        platform = before.pop("platform")
        facts = {key: value for key, value in platform.items() if key not in ("protocol", "parents")}
        assert after == before and read.platform_of(after["index"]).facts() == facts
        assert read.protocol == platform.get("protocol")


def test_the_parents_of_stored_runs():
    assert stored("0.2.0/tuned").parents == (
        FirstWeights(
            path="/data/fixture/offline/policies/policy.1.npz",
            checksum="9702eabaf2fd",
            iteration=1,
            offline=True,
        ),
    )
    weights, data = stored("0.2.0/offline").parents
    assert weights == FirstWeights(path="/data/fixture/stopped")
    assert data.checksum == stored("0.2.0/stopped").checksum_of_shards(4) == 4250200052
    old = stored("v1/offline")
    assert old.offline and old.stretches() == [(range(2), UNKNOWN_PLATFORM)]
    assert old.fixed_data == FixedData(
        subset="all", steps=162, episodes=9, mean_return=18, played_game_return=18
    )
    assert old.parents == (
        DataRun(checksum=2851380363, path="online", agent="dqn", seed=1, shards=2, shard_returns=(20, 16.4)),
    )


def test_facts_that_hid_in_the_platform():
    run = {"path": "/d", "agent": "dqn", "seed": 2, "shards": 5, "fingerprint": 77}
    data = {
        "runs": [run],
        "subset": "9%",
        "steps": 8,
        "episodes": 1,
        "mean_return": 3,
        "played_game_return": None,
    }
    hidden = {
        "behaviour_policy": "ab12",
        "parents": {"data": data},
        "derived": {"source": 5, "subset": "top:1%", "seed": 4, "ram": True},
    }
    read = with_platforms(
        "v1/online", {"device": "H100", **hidden}, {"code:mine": "c3", "jax": "9", **hidden}
    )
    assert read.parents == (
        Player(checksum="ab12"),
        DataRun(checksum=77, path="/d", agent="dqn", seed=2, shards=5),
        Original(checksum=5, subset="top:1%", seed=4, ram=True),
    )
    assert read.fixed_data == FixedData(subset="9%", steps=8, episodes=1, mean_return=3, several_games=True)
    assert not read.offline and read.stretches() == [
        (range(1), Platform(device="H100", precision="default")),
        (range(1, 2), Platform(versions={"jax": "9"}, code={"mine": "c3"})),
    ]


def test_only_a_fixed_policys_shards_were_cut_short():
    assert [stored(name).cut_short for name in ("0.2.0/atari", "v1/atari", "0.2.0/stopped")] == [2, 2, 0]
    assert [stored(f"0.2.0/{name}").python_policy for name in ("python_policy", "pixels")] == [{}, None]


def test_a_field_of_the_wrong_type_is_named():
    with pytest.raises(UserError, match=r"damaged.*\$\.seed"):
        with_platforms("v1/online", {}, {}, seed=[1])


def everything(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize("name", ["v1/online", "0.2.0/stopped"])
def test_reading_a_run_rewrites_nothing(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    before = everything(folder)
    open_dataset(folder).episodes[0]
    for command in ("inspect", "status", "verify", "repair"):
        assert not cli(command, folder)
    cli("export", folder, tmp_path / "export")
    cli("train", f"--base_dir={folder}", f"--gin_files={folder}/config.gin", "--dry_run")
    assert everything(folder) == before


class Crash(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v1/online", "0.2.0/tuned"])
def test_a_crash_at_any_rename_of_the_first_resume_loses_nothing(name, tmp_path, monkeypatch):
    def resume(folder):
        flags = f"--gin_files={FIXTURES / name}/config.gin", "--gin_bindings=Runner.num_iterations=3"
        cli("train", f"--base_dir={folder}", *flags)
        return read_manifest(RunFolder(folder)), digests(folder)

    def rename(source, target):
        renamed.append(os.path.basename(target))
        if len(renamed) == crash_at:
            raise Crash
        replace(source, target)

    replace, renamed, crash_at = os.replace, [], None
    monkeypatch.setattr(os, "replace", rename)
    unbroken = resume(shutil.copytree(FIXTURES / name, tmp_path / "unbroken/run"))
    # A shard's six files come one after the other, so the first stands for them all.
    places = [place for place, file in enumerate(renamed, 1) if "_ckpt" not in file or "observation" in file]
    assert renamed[0] == "manifest.json" and len(places) >= 7
    for crash_at in places:
        renamed.clear()
        folder = shutil.copytree(FIXTURES / name, tmp_path / f"at{crash_at}/run")
        with pytest.raises(Crash):
            resume(folder)
        assert open_dataset(folder).num_steps >= stored(name).num_steps
        assert resume(folder) == unbroken
