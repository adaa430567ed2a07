"""A reporter's process, which fills one sink.

It talks to the supervisor over its standard streams. Each line of its output is `NOTE` or `PROBLEM`, and then a text
for the user. When its input closes, it catches up and ends.
"""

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
from appliance.report.sync import Sink, sync_sink
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.utils.locks import file_lock
from appliance.utils.text import one_line, without_credentials

# After these two exit statuses, the last `PROBLEM` is the cause.
EXIT_USER_ERROR = 2
EXIT_OUTAGE = 75
_EXIT_OUT_OF_TIME = 124

NOTE = "note"
PROBLEM = "problem"


def reporter_command(sink_name: str, folder: RunFolder, seconds: float, python: str = sys.executable) -> list[str]:
    """Return a reporter's command line. Once its standard input closes, it has `seconds` to catch up and end."""
    return [python, "-P", "-m", "appliance.report", sink_name, str(folder.path), f"{seconds:g}"]


def main(sink_name: str, folder: RunFolder, seconds: float) -> NoReturn:
    # The supervisor's pipes move to private descriptors, so that the clients' own processes do not hold them open.
    pipe_in = os.dup(0)
    pipe_out = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    ending = threading.Event()
    threading.Thread(target=_exit_after_input_closes, args=(pipe_in, ending, seconds), daemon=True).start()

    def write_line(kind: str, text: str) -> None:
        if key := api_key():
            text = text.replace(key, "[removed]")
        with suppress(BrokenPipeError):
            os.write(pipe_out, f"{kind} {one_line(without_credentials(text), 2000)}\n".encode())

    try:
        python = extra_python("report", lambda *_: None)
        if python != Path(sys.executable):
            os.dup2(pipe_in, 0)
            os.dup2(pipe_out, 1)
            os.execv(python, reporter_command(sink_name, folder, seconds, str(python)))
        with file_lock(folder.path / sink_name / ".lock", "an earlier reporter", 60), Reader(folder) as reader:
            os.chdir(folder.path / sink_name)
            sink = _create_sink(sink_name, reader, tell=lambda text: write_line(NOTE, text))
            sync_sink(reader, sink, ending)
    except (ApplianceError, OSError) as error:
        write_line(PROBLEM, str(error))
        _exit(EXIT_USER_ERROR if isinstance(error, UserError) else EXIT_OUTAGE)
    except Exception:
        logging.exception("Unexpected error")
        _exit(1)
    _exit(0)


def kill_children(process: psutil.Process) -> None:
    """Kill a reporter's descendants one by one, since W&B's client has a process in a session of its own."""
    with suppress(psutil.Error):
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def _create_sink(sink_name: str, reader: Reader, tell: Callable[[str], None]) -> Sink:
    """Create the named sink. Its client is imported only now, since the Python that installs it does not have it."""
    recipe = _without_agent_command(load_recipe(str(reader.folder.recipe)))
    folder = reader.folder.path / sink_name
    if sink_name == "tensorboard":
        from appliance.report.tensorboard_sink import TensorBoardSink

        return TensorBoardSink(folder, recipe, tell)
    check_wandb(recipe.report)
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    from appliance.report.wandb_sink import WandbSink

    return WandbSink(folder, recipe, identity=repr(reader.get("created")), tell=tell)


def _without_agent_command(recipe: Recipe) -> Recipe:
    """Return the recipe as it is reported. A shell command may hold a secret in any form, so it is left out."""
    agent = recipe.agent.model_copy(update={"command": "[not reported]" if recipe.agent.command else ""})
    return recipe.model_copy(update={"agent": agent})


def _exit_after_input_closes(pipe: int, ending: threading.Event, seconds: float) -> None:
    while os.read(pipe, 4096):
        pass
    ending.set()
    time.sleep(seconds)
    _exit(_EXIT_OUT_OF_TIME)


def _exit(status: int) -> NoReturn:
    """Exit at once. A normal exit would run the client's exit hook, which waits for the server."""
    kill_children(psutil.Process())
    os._exit(status)
