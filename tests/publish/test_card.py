"""A dataset card averages only the runs of one experiment, and names no path."""

import dataclasses
import re

import pytest
from helpers import FIXTURES

from batch_rl.publish._card import card_text
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest
from batch_rl.storage.provenance import Platform, PlatformChange

FOLDER = RunFolder(FIXTURES / "v2/atari")


def run(seed, mean_return, settings=(), **fields):
    """A manifest of version 0.2.0, with one shard."""
    stored = read_manifest(FOLDER)
    first = stored.shards[0]
    shard = dataclasses.replace(first, mean_return=mean_return)
    settings = {} if settings is None else stored.settings | {"Runner.seed": str(seed)} | dict(settings)
    fields = {"agent": "dqn", "iterations": 1, **fields}
    return dataclasses.replace(stored, seed=seed, settings=settings, shards=(shard,), **fields)


def returns(card):
    """The agent, seeds and mean return in each row of the card's first table."""
    return re.findall(r"^\| .*? \| (.*?) \| ([\d, ]+) \| [\d,]+ \| ([\d.]+) \|", card, re.MULTILINE)


def test_seeds_of_one_experiment_are_averaged():
    card = card_text({"a": run(1, 1), "b": run(2, 2, {"Runner.num_workers": "7"})}, [], None)
    assert returns(card) == [("dqn", "1, 2", "1.5")] and "What differs" not in card


@pytest.mark.parametrize(
    ("plain", "other", "difference"),
    [
        ({}, {"settings": {"Agent.update_horizon": "7"}}, r"Agent.update_horizon = 7"),
        ({}, {"iterations": 9}, "iterations = 9"),
        ({}, {"platforms": (PlatformChange(0, Platform(code={"mine": "ab12"})),)}, "code:mine = ab12"),
        ({"settings": None}, {"settings": None, "protocol": "other"}, "protocol = other"),
        (
            {"settings": {"Runner.behaviour_policy": "'/home/alice/policies/policy.0.npz'"}},
            {"settings": {"Runner.behaviour_policy": "'/home/alice/policies/policy.199.npz'"}},
            "the policy's iteration = 199",
        ),
    ],
)
def test_experiments_of_one_name_are_kept_apart(plain, other, difference):
    places = {"all/1": run(1, 1, **plain), "all/2": run(2, 3, **plain), "all/3": run(3, 20, **other)}
    card = card_text(places, [], None)
    assert returns(card) == [("dqn (1)", "1, 2", "2.0"), ("dqn (2)", "3", "20.0")]
    assert f"| dqn (2) | {difference} | all/3 |" in card and "alice" not in card


def test_data_without_settings_is_told_apart_by_its_folders():
    places = {"good/1": run(1, 8, None), "good/2": run(2, 6, None), "bad/1": run(1, 1, None)}
    assert returns(card_text(places, [], None)) == [("dqn (1)", "1, 2", "7.0"), ("dqn (2)", "1", "1.0")]


@pytest.mark.parametrize("path", ["/home/alice/my runs/w.npz", "~alice/w.npz", "/scratch/alice"])
def test_a_card_holds_no_path(path):
    protocol = {"protocol": f"not the 2019 protocol: Agent.table = {path!r}"}
    places = {
        "a": run(1, 1, {"Agent.table": repr([path])}, **protocol),
        "b": run(2, 1),
        "c": run(3, 1, agent=path),
    }
    card = card_text(places, [], None)
    assert len(returns(card)) == 3 and "alice" not in card and "w.npz" not in card
