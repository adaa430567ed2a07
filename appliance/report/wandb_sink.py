"""The sink for Weights & Biases."""

import hashlib
import html
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import Any

import wandb
from wandb.errors import AuthenticationError, CommError, UsageError

from appliance.errors import InfraError, UserError
from appliance.recipe.schema import Recipe
from appliance.report.entries import ReportEntry
from appliance.report.settings import KEY, api_key, wandb_mode, wandb_project
from appliance.utils.files import write_atomically

_CAPTURE_NOTHING: dict[str, Any] = {
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "host": "",
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    # The default is the cloud's metadata service, and the setting cannot be empty. Nothing listens on port 0.
    "x_stats_coreweave_metadata_base_url": "http://127.0.0.1:0",
}
_IGNORED_VARIABLES = (
    "WANDB_SERVICE",
    "WANDB_SWEEP_ID",
    "WANDB_LAUNCH",
    "WANDB_CONFIG_PATHS",
    "WANDB_FORK_FROM",
    "WANDB_RESUME_FROM",
    "WANDB_IDENTITY_TOKEN_FILE",
)
"""These would make the W&B run a part of some other run."""
_UPLOAD_RETRIES = 5
_CURSOR_FILE = "appliance.json"
"""Lies in the folder of an offline run, and holds the position after its last entry."""


class WandbSink:
    """Reports to one W&B run for all starts of a run, whose id is made from `identity`.

    An entry's position is its `_step` there, so the server can say which entries it lacks.
    """

    def __init__(self, folder: Path, recipe: Recipe, identity: str, tell: Callable[[str], None]) -> None:
        self._folder = folder
        self._recipe = recipe
        self._tell = tell
        self._id = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._online = wandb_mode(recipe.report) == "online"
        self._upload_failed = Event()
        self.rewritable = not self._online
        self._voided: list[int] = []
        _prepare_environment(folder, self._online)

    def open(self) -> int:
        self._next = self._remove_unsynced_runs()
        self._cursor = self._next
        try:
            self._run = wandb.init(config=self._recipe.model_dump(), settings=self._settings())
        except (CommError, UsageError) as error:
            is_refusal = isinstance(error, AuthenticationError | UsageError) or re.search(r"error 40[13]\b", str(error))
            if not is_refusal:
                raise InfraError(f"The client says: {error}") from error
            fix = f"Check {KEY} and the other WANDB_ variables, then stop and resume the run."
            raise UserError(f"The client says: {error}", fix) from error
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        if self._online:
            # The client gives the server's step only once a row is begun.
            self._run.log({}, commit=False)
            self._next = self._run.step
            self._tell(f"See this run in Weights & Biases at {self._run.url}")
        else:
            command = f"{shlex.quote(sys.executable)} -m wandb sync {shlex.quote(str(self._folder))}/offline-run-*"
            self._tell(f"Send this run to Weights & Biases with: {command}")
        return self._next

    def add(self, position: int, entry: ReportEntry) -> None:
        pages = {
            name: wandb.Html(
                f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(text)}</pre>',
                inject=False,
                data_is_not_path=True,
            )
            for name, text in entry.texts.items()
        }
        # W&B drops a row that goes backwards, as a position may when the clock is set back.
        position = max(position, self._next)
        self._run.log({"step": entry.step, **entry.metrics, **pages}, step=position, commit=True)
        self._next = position + 1
        if entry.alert:
            self._run.alert(entry.alert[:64], entry.texts["alerts"], level="WARN", wait_duration=1)

    def flush(self, voided: list[int]) -> None:
        if self._upload_failed.is_set():
            raise InfraError("The server does not accept the run's metrics.")
        if self._online and voided != self._voided:
            self._voided = voided
            self._run.summary["voided_rows"] = voided
        if not self._online and self._next != self._cursor:
            write_atomically(Path(self._run.dir).parent / _CURSOR_FILE, json.dumps({"format": 1, "next": self._next}))
            self._cursor = self._next

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        wandb.teardown()

    def _remove_unsynced_runs(self) -> int:
        """Remove the client's folders that `wandb sync` has not sent, and return the position after what it has.

        `wandb sync` appends, so what it has sent must not be written again.
        """
        position = 0
        for old in self._folder.glob(f"*run-*-{self._id}*"):
            if any(old.glob("*.wandb.synced")) and (old / _CURSOR_FILE).exists():
                position = max(position, json.loads((old / _CURSOR_FILE).read_text())["next"])
            else:
                shutil.rmtree(old)
        return position

    def _settings(self) -> wandb.Settings:
        return wandb.Settings(
            run_id=self._id,
            run_name=os.environ.get("WANDB_NAME") or self._folder.parent.name,
            project=wandb_project(self._recipe.report),
            resume="allow",
            root_dir=str(self._folder.parent),
            use_dot_wandb=False,
            quiet=True,
            x_transaction_log_flush_interval=1,
            # Left alone, the client would retry in silence for days.
            x_file_stream_retry_max=_UPLOAD_RETRIES,
            stop_on_fatal_error=True,
            stop_fn=self._upload_failed.set,
            **_CAPTURE_NOTHING,
        )


def _prepare_environment(folder: Path, online: bool) -> None:
    """Set the client's variables. It gets the key only when online, and keeps its files in the run's folder."""
    key = api_key()
    for name in (KEY, *_IGNORED_VARIABLES):
        os.environ.pop(name, None)
    if online:
        os.environ[KEY] = key
    os.environ["WANDB_MODE"] = "online" if online else "offline"
    os.environ["WANDB_CACHE_DIR"] = str(folder / "client")
    os.environ["WANDB_DATA_DIR"] = str(folder / "client")
