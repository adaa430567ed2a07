"""Starting a run and waiting for its end. Unlike after `up`, the run does not outlive an interruption."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from appliance.errors import InfraError
from appliance.recipe.schema import Recipe
from appliance.store.describe import setup_detail
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.views import RunView
from appliance.supervisor.launch import ask_to_stop, start_run

_RUN_SECONDS = 12 * 3600
"""Set-up may have to compile the GPU stack."""
_STOP_SECONDS = 600
_REPEAT_SECONDS = 30


@contextmanager
def on_ending_signals(handler: Callable[..., object]) -> Iterator[None]:
    """Ctrl-C, `kill` and a closed terminal. One that is ignored, as under `nohup`, stays so."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {each: signal.signal(each, handler) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def run_to_end(folder: RunFolder, recipe: Recipe, say: Callable[[str], None]) -> RunView:
    # Until `start` returns there is no process id to stop.
    postponed: list[int] = []
    with on_ending_signals(lambda number, _frame: postponed.append(number)):
        start_run(folder, recipe)
    with Reader(folder) as reader:
        try:
            if postponed:
                raise KeyboardInterrupt
            return _ended(reader, _RUN_SECONDS, say)
        finally:
            if pid := reader.run().pid:
                ask_to_stop(pid)
                say(f"Stopping the run {folder.name}.")
                _ended(reader, _STOP_SECONDS, lambda _: None)


def _ended(reader: Reader, seconds: float, say: Callable[[str], None]) -> RunView:
    deadline, said, said_at = time.monotonic() + seconds, "", 0.0
    while (run := reader.run()).pid:
        step = next((step for step in reader.setup() if step.state == "running"), None)
        doing = step.title if step else run.activity
        if time.monotonic() > deadline:
            cause = f"Waited {seconds:g} s for the run to end. It is at: {doing}."
            raise InfraError(cause, f"If it does not stop, `kill -9 {run.pid}` ends it.")
        if doing and (doing != said or time.monotonic() - said_at > _REPEAT_SECONDS):
            say(f"  {doing}: {setup_detail(step)}" if step and step.detail else f"  {doing}")
            said, said_at = doing, time.monotonic()
        time.sleep(0.2)
    return run
