"""The `logs` command, which prints the supervisor's or the trainer's log."""

import os
import time
from collections import deque
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from appliance.cli.options import AsJson, RunName
from appliance.cli.output import show, show_json

if TYPE_CHECKING:
    from appliance.store.reader import Reader

_POLL_SECONDS = 0.5


def logs(
    run: RunName = None,
    trainer: Annotated[bool, typer.Option("--trainer", help="The trainer's log, not the supervisor's.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, max=10**9, help="How many lines; 0 for all.")] = 200,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the end of a run's log."""
    from appliance.store.folder import find_run
    from appliance.store.reader import Reader

    folder = find_run(run)
    path = folder.log("trainer" if trainer else "supervisor")
    with Reader(folder) as reader:
        while follow and not path.exists() and reader.run().pid:
            time.sleep(_POLL_SECONDS)
        with open(path if path.exists() else os.devnull, encoding="utf-8", errors="replace") as file:
            tail = [line.rstrip("\n") for line in deque(file, maxlen=lines or None)]
            if as_json:
                show_json(tail)
                return
            for line in tail:
                show(line)
            if follow:
                _show_new_lines(file, reader)


def _show_new_lines(file: TextIO, reader: "Reader") -> None:
    """Print what is added to the log until the run has ended."""
    while True:
        # This is asked before the file is read, so that the run's last lines are not lost.
        has_ended = reader.run().pid is None
        for line in file:
            show(line.rstrip("\n"))
        if has_ended:
            return
        time.sleep(_POLL_SECONDS)
