"""A copy of a run's settings and metrics in Weights & Biases, which stays one W&B run across resumes."""

import ast
import json
import os
import uuid
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from batch_rl.console.output import say
from batch_rl.errors import UserError, require
from batch_rl.runs.short_paths import public_parts, with_short_paths
from batch_rl.storage.files import output_file, parsing
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.metrics_file import read_metrics
from batch_rl.storage.records import parse_record, to_fields

_FINISH_SECONDS = 60  # How long a run waits for its last upload. The next resume sends what is missing.
_WAYS_OUT = "Run `wandb login`, or set WANDB_MODE=offline, or drop --wandb."
# By default W&B sends the command line, the working directory, Python's path, the host's name and git's remote.
_PRIVATE = {"x_disable_meta": True, "disable_git": True, "save_code": False, "host": "", "console": "off"}


def import_wandb(project: bool | str, *, needs_login: bool = True) -> ModuleType:
    """Imports the library, and refuses a project name that it would refuse. True stands for the default name.

    With `needs_login`, it also refuses a user who has no key. It asks no server, and so cannot tell a wrong key.
    """
    # A folder of W&B's logs in the working directory would pass for `wandb` itself.
    require("wandb.sdk", "wandb")
    wandb = require("wandb", "wandb")
    try:
        wandb.Settings(project=_project_name(project))
    except wandb.Error as error:
        raise UserError(f"--wandb cannot be {project}. {error}") from error
    if needs_login:
        _check_login()
    return wandb


def _check_login() -> None:
    """Looks for a key wherever W&B does. `wandb.login` would also ask the server who the user is."""
    from wandb import Error
    from wandb.sdk.lib.wbauth import authenticate_session
    from wandb.sdk.wandb_setup import singleton

    try:
        settings = singleton().settings
        if settings.mode in ("offline", "dryrun", "disabled"):
            return
        host = settings.base_url
        key = authenticate_session(host=host, source="batch_rl", prompt=False, update_session=False)
    except (Error, ValueError) as error:  # The second is for a WANDB_ variable with a wrong value.
        raise UserError(
            f"Weights & Biases refuses its settings. Mend them or drop --wandb: {error}"
        ) from None
    if not key:
        raise UserError(f"You are not logged in to Weights & Biases. {_WAYS_OUT}")


def _project_name(project: bool | str) -> str:
    return project if isinstance(project, str) else os.environ.get("WANDB_PROJECT") or "batch_rl"


def _state_file(folder: RunFolder) -> Path:
    return folder.root / "wandb" / "batch_rl.json"


class _State(msgspec.Struct):
    """The W&B run that copies a run."""

    project: str
    id: str
    sent: int  # How many iterations it is known to have.


def _read_state(folder: RunFolder) -> _State | None:
    if not (path := _state_file(folder)).exists():
        return None
    with parsing(path):
        return parse_record(path.read_bytes(), _State)


def is_behind(folder: RunFolder) -> bool:
    """Whether the run has metrics that may not have been sent."""
    state = _read_state(folder)
    return any(record["iteration"] >= (state.sent if state else 0) for record in read_metrics(folder)[-1:])


def describe_run(manifest: Manifest) -> dict[str, Any]:
    """The config that W&B shows. Its keys may have no dots, so `Agent.gamma` becomes {"Agent": {"gamma": ...}}."""
    config: dict[str, Any] = {
        "agent": manifest.agent,
        "game": manifest.environment.game,
        "seed": manifest.seed,
        "sticky_actions": manifest.environment.sticky_probability > 0,
    }
    if manifest.offline and (data := manifest.fixed_data):
        config["data"] = {key: getattr(data, key) for key in ("subset", "steps", "episodes", "mean_return")}
    groups: dict[str, dict[str, Any]] = {}
    for name, text in manifest.settings.items():
        owner, _, parameter = name.rpartition(".")
        groups.setdefault(owner.replace(".", "_"), {})[parameter] = _value(with_short_paths(text))
    return groups | config


def _value(text: str) -> Any:
    """A binding's value, so that W&B can sort and plot by it. References such as `@dqn_loss` stay text."""
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError):
        return text


def _group_and_name(folder: RunFolder, manifest: Manifest) -> tuple[str | None, str]:
    """In EXPERIMENT/GAME/SEED, as the launcher lays runs out, the group is the experiment, with any sweep's root."""
    parts = public_parts(folder.root) or [manifest.agent]
    if parts[-1] != str(manifest.seed):
        return None, parts[-1]
    if len(parts) < 3:
        return None, "/".join(parts)
    start = -4 if "=" in parts[-3] else -3
    return "/".join(parts[start:-2]), "/".join(parts[start:])


class WandbLog:
    """Sends the lines of `metrics.jsonl` that W&B lacks, with the iteration as W&B's step.

    Only a log-in that is refused at the first start raises an error. After any other failure the run goes on alone.
    W&B works through a helper process and the network, so its failures are exceptions of many kinds.
    """

    def __init__(self, folder: RunFolder, manifest: Manifest, project: bool | str):
        wandb = import_wandb(project, needs_login=False)
        self._folder, self._broken = folder, False
        self._run: Any = None
        earlier: _State | None = None
        try:
            earlier = _read_state(folder)
            if earlier and project not in (True, earlier.project):
                earlier = None  # Another project gets a W&B run of its own, with the whole history.
            self._state = earlier or _State(_project_name(project), uuid.uuid4().hex[:12], sent=0)
            self._start(wandb, manifest)
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            if not earlier:
                raise UserError(f"Weights & Biases did not start: {error} {_WAYS_OUT}") from error
            self._give_up(error)  # It has worked before, and must not end a job that was requeued.
        except Exception as error:
            self._give_up(error)

    def _start(self, wandb: ModuleType, manifest: Manifest) -> None:
        group, name = _group_and_name(self._folder, manifest)
        self._run = wandb.init(
            project=self._state.project,
            id=self._state.id,
            resume="allow",
            reinit="create_new",  # It leaves alone any W&B run of the program that called us.
            name=os.environ.get("WANDB_NAME") or name,
            group=os.environ.get("WANDB_RUN_GROUP") or group,
            job_type="offline" if manifest.offline else "online",
            config=describe_run(manifest),
            allow_val_change=True,  # A resume may raise Runner.num_iterations.
            dir=self._folder.root,
            settings=wandb.Settings(
                quiet=True, finish_timeout=_FINISH_SECONDS, finish_timeout_raises=True, **_PRIVATE
            ),
        )
        self._save_state()
        self._run.define_metric("*", step_metric="steps")
        # Without a server to ask, the state file says what was logged before this resume.
        self._next: int = self._state.sent if self._run.offline else self._run.step

    def send(self) -> None:
        """Logs each finished iteration that W&B does not have yet."""
        if self._broken:
            return
        try:
            for record in read_metrics(self._folder):
                if (iteration := record["iteration"]) >= self._next:
                    values = {name: value for name, value in record.items() if value is not None}
                    self._run.log(values, step=iteration, commit=True)
                    self._next = iteration + 1
        except Exception as error:
            self._give_up(error)

    def close(self, *, finished: bool) -> None:
        if self._broken:
            return
        try:
            self._run.finish(exit_code=0 if finished else 1)
            if not self._run.disabled:
                self._state.sent = self._next  # It is certain that W&B has them.
                self._save_state()
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._broken = True
        say(
            f"Note: Weights & Biases has failed ({error!r}). The run is unharmed, and metrics.jsonl has every "
            "line. To send the rest, run this training command again."
        )

    def _save_state(self) -> None:
        with output_file(_state_file(self._folder)) as temporary:
            temporary.write_text(json.dumps(to_fields(self._state)))
