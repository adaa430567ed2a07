"""One W&B run for all starts of a run. An entry's position is its `_step`, so the server knows what it lacks."""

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
# They would make this a part of some other run.
_IGNORED = ("SERVICE", "SWEEP_ID", "LAUNCH", "CONFIG_PATHS", "FORK_FROM", "RESUME_FROM", "IDENTITY_TOKEN_FILE")
_UPLOAD_RETRIES = 5
_CURSOR = "appliance.json"


class WeightsAndBiases:
    def __init__(self, folder: Path, recipe: Recipe, identity: str, tell: Callable[[str], None]) -> None:
        self._folder, self._recipe, self._tell = folder, recipe, tell
        self._id = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._online = wandb_mode(recipe.report) == "online"
        self._cut_off = Event()
        self.rewritable = not self._online
        self._voided: list[int] = []
        _prepare_environment(folder, self._online)

    def open(self) -> int:
        self._next = self._noted = self._keep_only_synced()
        try:
            self._run = wandb.init(config=self._recipe.model_dump(), settings=self._settings())
        except (CommError, UsageError) as error:
            if not isinstance(error, AuthenticationError | UsageError) and not re.search(r"error 40[13]\b", str(error)):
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
        self._run.log({"step": entry.step, **entry.figures, **pages}, step=position, commit=True)
        self._next = position + 1
        if entry.alert:
            self._run.alert(entry.alert[:64], entry.texts["alerts"], level="WARN", wait_duration=1)

    def flush(self, voided: list[int]) -> None:
        if self._cut_off.is_set():
            raise InfraError("The server does not take the run's figures.")
        if self._online and voided != self._voided:
            self._run.summary["voided_rows"] = self._voided = voided
        if not self._online and self._next != self._noted:
            write_atomically(Path(self._run.dir).parent / _CURSOR, json.dumps({"format": 1, "next": self._next}))
            self._noted = self._next

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        wandb.teardown()

    def _keep_only_synced(self) -> int:
        """`wandb sync` appends, so what it has sent must not be written again. Returns the position after that."""
        after = 0
        for old in self._folder.glob(f"*run-*-{self._id}*"):
            if any(old.glob("*.wandb.synced")) and (old / _CURSOR).exists():
                after = max(after, json.loads((old / _CURSOR).read_text())["next"])
            else:
                shutil.rmtree(old)
        return after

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
            stop_fn=self._cut_off.set,
            **_CAPTURE_NOTHING,
        )


def _prepare_environment(folder: Path, online: bool) -> None:
    key = api_key()
    for name in (KEY, *(f"WANDB_{each}" for each in _IGNORED)):
        os.environ.pop(name, None)
    os.environ.update({"WANDB_MODE": "online", KEY: key} if online else {"WANDB_MODE": "offline"})
    os.environ.update({f"WANDB_{each}_DIR": str(folder / "client") for each in ("CACHE", "DATA")})
