"""The process that serves one sink. It says what the user should know on standard output, a line at a time."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from appliance.errors import ApplianceError, UserError
from appliance.install.extras import extra_python
from appliance.recipe.loading import load_recipe
from appliance.recipe.schema import Recipe
from appliance.report.settings import api_key, check_wandb
from appliance.report.sync import Sink, copy
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.utils.locks import locked
from appliance.utils.text import one_line, without_credentials

# Exit statuses. After the first two, the last line is the cause.
MISTAKE, OUTAGE, OUT_OF_TIME = 2, 75, 124
NOTE, PROBLEM = "note", "problem"


def command(name: str, folder: RunFolder, seconds: float, python: str = sys.executable) -> list[str]:
    """Once its standard input closes, it has `seconds` to catch up and end."""
    return [python, "-P", "-m", "appliance.report", name, str(folder.path), f"{seconds:g}"]


def main(name: str, folder: RunFolder, seconds: float) -> NoReturn:
    ending = threading.Event()
    # The clients' own processes must not hold the supervisor's pipes open.
    pipe_in, pipe_out = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=_end_in_time, args=(pipe_in, ending, seconds), daemon=True).start()

    def say(kind: str, text: str) -> None:
        text = without_credentials(text.replace(key, "[removed]") if (key := api_key()) else text)
        with suppress(BrokenPipeError):
            os.write(pipe_out, f"{kind} {one_line(text, 2000)}\n".encode())

    try:
        if (python := extra_python("report", lambda *_: None)) != Path(sys.executable):
            os.dup2(pipe_in, 0)
            os.dup2(pipe_out, 1)
            os.execv(python, command(name, folder, seconds, str(python)))
        with locked(folder.path / name / ".lock", "an earlier reporter", 60), Reader(folder) as reader:
            os.chdir(folder.path / name)
            copy(reader, _sink(name, reader, lambda text: say(NOTE, text)), ending)
    except (ApplianceError, OSError) as error:
        say(PROBLEM, str(error))
        _exit(MISTAKE if isinstance(error, UserError) else OUTAGE)
    except Exception:
        logging.exception("Unexpected error")
        _exit(1)
    _exit(0)


def kill_children(process: psutil.Process) -> None:
    """W&B's client has a process in a session of its own."""
    with suppress(psutil.Error):
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def _sink(name: str, reader: Reader, tell: Callable[[str], None]) -> Sink:
    """The clients are imported late: the Python that installs them does not have them."""
    recipe, folder = _shareable(load_recipe(str(reader.folder.recipe))), reader.folder.path / name
    if name == "tensorboard":
        from appliance.report.tensorboard_sink import TensorBoard

        return TensorBoard(folder, recipe, tell)
    check_wandb(recipe.report)
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    from appliance.report.wandb_sink import WeightsAndBiases

    return WeightsAndBiases(folder, recipe, repr(reader.get("created")), tell)


def _shareable(recipe: Recipe) -> Recipe:
    """A shell command may hold a secret in any form."""
    agent = recipe.agent.model_copy(update={"command": recipe.agent.command and "[not reported]"})
    return recipe.model_copy(update={"agent": agent})


def _end_in_time(pipe: int, ending: threading.Event, seconds: float) -> None:
    while os.read(pipe, 4096):
        pass
    ending.set()
    time.sleep(seconds)
    _exit(OUT_OF_TIME)


def _exit(status: int) -> NoReturn:
    """The client's exit hook would wait for the server."""
    kill_children(psutil.Process())
    os._exit(status)
