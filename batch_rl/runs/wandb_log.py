"""A copy of a run's settings and metrics in Weights & Biases, which stays one W&B run across resumes."""

import ast
import json
import os
import uuid
from pathlib import Path
from types import ModuleType
from typing import Any

from batch_rl.dataset.files import output_file, parsing
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.manifest import Manifest
from batch_rl.errors import UserError, require
from batch_rl.runs.metrics import read_metrics
from batch_rl.system.output import say

_FINISH_SECONDS = (
    60  # The longest that a run waits for its last upload. The next resume sends what is missing.
)


def import_wandb(project: bool | str) -> ModuleType:
    """Imports the library, and refuses a project name that it would refuse. True stands for the default name."""
    require(
        "wandb.sdk", "wandb"
    )  # A folder of W&B's logs in the working directory would pass for `wandb` itself.
    wandb = require("wandb", "wandb")
    try:
        wandb.Settings(project=_project_name(project))
    except wandb.Error as error:
        raise UserError(f"--wandb cannot be {project}. {error}") from error
    return wandb


def _project_name(project: bool | str) -> str:
    return project if isinstance(project, str) else os.environ.get("WANDB_PROJECT") or "batch_rl"


def _state_file(folder: RunFolder) -> Path:
    return folder.root / "wandb" / "batch_rl.json"


def _read_state(folder: RunFolder) -> dict[str, Any]:
    """The W&B run's `project` and `id`, and how many iterations were `sent`. It is empty if there is no such run."""
    if not (path := _state_file(folder)).exists():
        return {}
    with parsing(path):
        return dict(json.loads(path.read_bytes()))


def is_behind(folder: RunFolder) -> bool:
    """Whether the run has metrics that may not have been sent."""
    return any(
        record["iteration"] >= _read_state(folder).get("sent", 0) for record in read_metrics(folder)[-1:]
    )


def describe_run(manifest: Manifest) -> dict[str, Any]:
    """The config that W&B shows. Its keys may have no dots, so `Agent.gamma` becomes {"Agent": {"gamma": ...}}."""
    config: dict[str, Any] = {
        "agent": manifest.agent,
        "game": manifest.environment.game,
        "seed": manifest.seed,
        "sticky_actions": manifest.environment.sticky_probability > 0,
    }
    if manifest.source:
        config["data"] = {key: manifest.source[key] for key in ("subset", "steps", "episodes", "mean_return")}
    groups: dict[str, dict[str, Any]] = {}
    for name, text in manifest.settings.items():
        owner, _, parameter = name.rpartition(".")
        groups.setdefault(owner.replace(".", "_"), {})[parameter] = _value(text)
    return groups | config


def _value(text: str) -> Any:
    """A binding's value, so that W&B can sort and plot by it. References such as `@dqn_loss` stay text."""
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError):
        return text


def _group_and_name(folder: RunFolder, manifest: Manifest) -> tuple[str | None, str]:
    """In EXPERIMENT/GAME/SEED, as the launcher lays runs out, the group is the experiment, with any sweep's root."""
    parts = folder.root.parts[1:]
    if len(parts) < 3 or parts[-1] != str(manifest.seed):
        return None, folder.root.name
    start = -4 if "=" in parts[-3] else -3
    return "/".join(parts[start:-2]), "/".join(parts[start:])


class WandbLog:
    """Sends the lines of `metrics.jsonl` that W&B lacks, with the iteration as W&B's step."""

    def __init__(self, folder: RunFolder, manifest: Manifest, project: bool | str):
        wandb = import_wandb(project)
        self._folder, self._state = folder, _read_state(folder)
        if project is not True and project != self._state.get("project"):
            self._state = {}  # Another project gets a W&B run of its own, with the whole history.
        resumed = bool(self._state)
        fresh: dict[str, Any] = {"project": _project_name(project), "id": uuid.uuid4().hex[:12], "sent": 0}
        self._state = fresh | self._state
        self._broken = False
        group, name = _group_and_name(folder, manifest)
        try:
            self._run = wandb.init(
                project=self._state["project"],
                id=self._state["id"],
                resume="allow",
                reinit="create_new",  # It leaves alone any W&B run of the program that called us.
                name=os.environ.get("WANDB_NAME") or name,
                group=os.environ.get("WANDB_RUN_GROUP") or group,
                job_type="offline" if manifest.source else "online",
                config=describe_run(manifest),
                allow_val_change=True,  # A resume may raise Runner.num_iterations.
                dir=folder.root,
                settings=wandb.Settings(console="off", quiet=True, finish_timeout=_FINISH_SECONDS),
            )
            self._run.define_metric("*", step_metric="steps")
            # Without a server to ask, the state file says what was logged before this resume.
            self._next: int = self._state["sent"] if self._run.offline else self._run.step
        except wandb.Error as error:
            if not resumed:
                raise UserError(
                    f"Weights & Biases did not start: {error} Run `wandb login`, or set WANDB_MODE=offline, or "
                    "drop --wandb."
                ) from error
            self._give_up(error)  # It has worked before, and an outage must not end a job that was requeued.
        else:
            self._save_state()

    def send(self) -> None:
        """Logs each finished iteration that W&B does not have yet. A failure of W&B never stops the run."""
        for record in () if self._broken else read_metrics(self._folder):
            if (iteration := record["iteration"]) < self._next:
                continue
            values = {name: value for name, value in record.items() if value is not None}
            try:
                self._run.log(values, step=iteration, commit=True)
            except Exception as error:  # Its helper process may have died, which raises errors of many kinds.
                self._give_up(error)
                return
            self._next = iteration + 1

    def close(self, *, finished: bool) -> None:
        if self._broken:
            return
        try:
            self._run.finish(exit_code=0 if finished else 1)
        except Exception as error:
            self._give_up(error)
        else:
            self._state["sent"] = self._next  # Only now is it certain that they are in W&B's own files.
            self._save_state()

    def _give_up(self, error: Exception) -> None:
        self._broken = True
        say(
            f"Note: Weights & Biases has failed ({error!r}). The run is unharmed, and metrics.jsonl has every "
            "line. To send the rest, run this training command again."
        )

    def _save_state(self) -> None:
        with output_file(_state_file(self._folder)) as temporary:
            temporary.write_text(json.dumps(self._state))
