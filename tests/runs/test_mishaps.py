"""Random sequences of the things that happen to a folder over weeks. Set BATCH_RL_MISHAPS for more than 24."""

import contextlib
import dataclasses
import gc
import hashlib
import io
import itertools
import json
import os
import random
import re
import shlex
import shutil
from unittest import mock

import jax
import pytest
from helpers import FIXTURES, assert_same_weights, cli, digests, metrics, slow, train_offline, train_tiny

from batch_rl import UserError
from batch_rl.runs.checkpoints import CheckpointRecord
from batch_rl.runs.saved import load, save
from batch_rl.storage.layout import RunFolder

SEQUENCES = int(os.environ.get("BATCH_RL_MISHAPS", "24"))
OFFLINE = (
    "Runner.num_iterations=5",
    "Runner.training_steps=16",
    "Runner.evaluation_steps=0",
    "Runner.policy_period=2",
    "Agent.batch_size=4",
    "DQNNetwork.hidden_sizes=(4,)",
)


def begin_as_version_1(folder):
    """Two iterations whose checkpoints, like those of 0.1.2, hold no copy of the manifest or the metrics.

    The stored runs of 0.1.2 would not do: another CPU made them, so playing them again rounds differently.
    """
    run = RunFolder(train_tiny(folder, "Runner.num_iterations=2"))
    for path in run.checkpoints.iterdir():
        record, saved = load(path, CheckpointRecord)
        save(run, path, dataclasses.replace(record, manifest=None, earlier_metrics=[]), saved.arrays)


# By name, the command that trains, and any that begins the run.
KINDS = {
    "online": (train_tiny, None),
    "prioritised": (lambda folder: train_tiny(folder, "Agent.replay_scheme='prioritized'"), None),
    "offline": (lambda folder: train_offline(folder, FIXTURES / "v1/online", *OFFLINE), None),
    "version 1": (train_tiny, begin_as_version_1),
}


class Killed(BaseException):
    pass


def files(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def shard_bytes(folder):
    paths = (path for name in ("replay_logs", "meta") for path in folder.glob(f"{name}/*"))
    return {(str(path.relative_to(folder)), hashlib.md5(path.read_bytes()).hexdigest()) for path in paths}


def copy_file(source, target):
    with contextlib.suppress(FileNotFoundError):  # A live run may have renamed it since it was listed.
        data = source.read_bytes()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)


class Mishaps:
    """Each public method is one mishap, or one command. Every command checks that it harmed no shard."""

    def __init__(self, root, rng, train, unbroken):
        self.folder, self.backups, self.dropped = root / "run", [], False
        self._rng, self._train, self._places = rng, train, (root / str(n) for n in itertools.count())
        self._right = shard_bytes(unbroken)

    def _command(self, body, on_rename=lambda: None, *, repairs=False):
        """Returns what the command said, if it failed."""
        before = shard_bytes(self.folder)

        def replace(source, target, real=os.replace):
            on_rename()
            real(source, target)

        output = io.StringIO()
        with (
            mock.patch("os.replace", replace),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
        ):
            try:
                complaint = output.getvalue() if body() == 1 else None
            except UserError as error:
                complaint = str(error)
            except Killed:
                complaint = None
        self._said = output.getvalue()
        print(self._said, complaint or "")
        after = shard_bytes(self.folder)
        aside = {entry for place in self.folder.glob("set_aside/*") for entry in shard_bytes(place)}
        assert before <= after | aside, "a shard file is gone"
        if not self.dropped:
            assert after - before <= self._right, "a shard file was written with other bytes"
            assert repairs or before & self._right <= after, "a resume moved a finished shard"
        return complaint

    def _snapshot(self):
        """The folder as it would be if its writer died now."""
        place = next(self._places)
        for name in files(self.folder):
            copy_file(self.folder / name, place / name)
        for claim in place.glob(".lock/*.json"):
            with contextlib.suppress(ValueError):
                claim.write_text(json.dumps({**json.loads(claim.read_text()), "process_start": "ended"}))
        return place

    def _back_up_sometimes(self):
        if self._rng.random() < 0.1:
            self.backups.append(self._snapshot())

    def _killed(self, body, renames, **options):
        left, remains = itertools.count(self._rng.randrange(renames), -1), []

        def on_rename():
            self._back_up_sometimes()
            if not next(left):
                remains.append(self._snapshot())
                raise Killed

        self._command(body, on_rename, **options)
        if remains:  # Nothing that the command did as it unwound counts.
            shutil.rmtree(self.folder)
            remains[0].rename(self.folder)

    def _any_file(self, folder):
        """The few files that hold a run together are as likely as the many of its shards."""
        names = files(folder)
        top = self._rng.choice(
            [name.parts[0] for name in names if not name.name.startswith("events")] or [""]
        )
        if self._rng.random() < 0.7:
            top = self._rng.choice(sorted({name.parts[0] for name in names} | {"manifest.json"}))
        return self._rng.choice([name for name in names if name.parts[0] == top] or [None])

    def lose(self):
        if name := self._any_file(self.folder):
            print(name)
            (self.folder / name).unlink()

    def cut(self):
        if name := self._any_file(self.folder):
            print(name)
            os.truncate(self.folder / name, int((self.folder / name).stat().st_size * self._rng.random()))

    def roll_back(self):
        if self.backups and (name := self._any_file(backup := self._rng.choice(self.backups))):
            print(name, "from", backup)
            copy_file(backup / name, self.folder / name)

    def restore_part(self):
        if self.backups:
            backup = self._rng.choice(self.backups)
            for part in sorted(backup.iterdir()):
                if self._rng.random() < 0.5:
                    print(part)
                    if part.is_dir() and self._rng.random() < 0.2:  # As `rsync --delete` does.
                        shutil.rmtree(self.folder / part.name, ignore_errors=True)
                    for name in files(backup):
                        if name.parts[0] == part.name:
                            copy_file(backup / name, self.folder / name)

    def copy_live(self):
        """Goes on with a copy, made file by file in any order while the run wrote."""
        copy, wait = next(self._places), self._rng.randrange(30)
        copy.mkdir()

        def walk(place):
            entries = sorted(place.iterdir()) if place.is_dir() else []
            for entry in self._rng.sample(entries, len(entries)):
                if entry.is_dir():
                    yield from walk(entry)
                else:
                    yield copy_file(entry, copy / entry.relative_to(self.folder))

        steps = itertools.chain([None] * wait, walk(self.folder))
        self._command(
            lambda: self._train(self.folder), lambda: list(itertools.islice(steps, self._rng.randrange(4)))
        )
        list(steps)
        self.folder = copy

    def kill(self):
        self._killed(lambda: self._train(self.folder), 45)

    def kill_a_repair(self):
        self._killed(lambda: cli("repair", self.folder), 3, repairs=True)

    def repair(self, *flags):
        self.dropped |= "--drop_lost" in flags
        return self._command(lambda: cli("repair", self.folder, *flags), repairs=True)

    def resume(self):
        sound = self.verify() is None and "cannot resume" not in self._said
        complaint = self._command(lambda: self._train(self.folder), self._back_up_sometimes)
        assert not (sound and complaint), "verify passed a run that cannot resume"
        return complaint

    def verify(self):
        before = digests(self.folder, "**/*") if files(self.folder) else {}
        complaint = self._command(lambda: cli("verify", self.folder))
        assert not before or digests(self.folder, "**/*") == before
        return complaint

    def follow_the_advice(self):
        """Does what each refusal says, until the run is complete and `verify` finds its data and state whole."""
        complaint = None
        for _ in range(8):
            complaint = complaint or self.resume() or self._data_faults()
            if not complaint:
                return
            if complaint.endswith(f": touch {self.folder}/redo.txt"):
                complaint = (self.folder / "redo.txt").touch()
                continue
            if complaint.endswith("Use another base_dir.") and not any(self.folder.glob("*/*.npz")):
                # Stray shard files with no sidecar could be anyone's data.
                complaint, self.folder = None, next(self._places)
                continue
            advice = re.findall(r": (batch-rl repair .*)$", complaint, re.M)
            assert advice, f"no way on: {complaint}"
            _, _, folder, *flags = shlex.split(advice[-1])
            assert folder == str(self.folder)
            complaint = self.repair(*flags)
        pytest.fail(f"the advice goes round in circles: {complaint}")

    def _data_faults(self):
        """Only a copy can bring back an older policy."""
        return "\n".join(line for line in (self.verify() or "").splitlines() if "policy." not in line)


@pytest.fixture(scope="module")
def unbroken_runs(tmp_path_factory):
    return {name: train(tmp_path_factory.mktemp("unbroken")) for name, (train, _) in KINDS.items()}


EVENTS = {
    "lose": 4,
    "cut": 3,
    "roll_back": 2,
    "restore_part": 2,
    "copy_live": 1,
    "kill": 2,
    "kill_a_repair": 1,
    "resume": 1,
    "repair": 1,
}


@pytest.mark.parametrize("seed", [seed if seed < 4 else slow(seed) for seed in range(SEQUENCES)])
def test_a_run_survives_any_sequence(seed, unbroken_runs, tmp_path, record_property):
    rng, kind = random.Random(seed), list(KINDS)[seed % len(KINDS)]
    (train, begin), unbroken = KINDS[kind], unbroken_runs[kind]
    run = Mishaps(tmp_path, rng, train, unbroken)
    if begin:
        begin(run.folder)
        run.backups.append(shutil.copytree(run.folder, tmp_path / "as begun"))
    first = rng.choice(["kill", "kill", "copy_live", "resume"])
    for event in [first, *rng.choices(list(EVENTS), list(EVENTS.values()), k=rng.randint(2, 6))]:
        print(f"--- {event}")
        run.folder.mkdir(exist_ok=True)
        getattr(run, event)()
    print("--- follow the advice")
    run.follow_the_advice()
    record_property("dropped", run.dropped)
    if not run.dropped:
        assert shard_bytes(run.folder) == shard_bytes(unbroken)
        assert_same_weights(run.folder, unbroken)
        losses = {line["iteration"]: line.get("loss") for line in metrics(run.folder)}
        assert (
            4 in losses
            and losses.items() <= {m["iteration"]: m.get("loss") for m in metrics(unbroken)}.items()
        )
    shutil.rmtree(tmp_path)
    if seed % 20 == 0:  # Every run compiles programs of its own.
        jax.clear_caches()
        gc.collect()
