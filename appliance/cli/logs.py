"""`logs`."""

import time
from collections import deque
from typing import Annotated

import typer

from appliance.cli.output import AsJson, RunName, show, show_json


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
            time.sleep(0.5)
        with open(path if path.exists() else "/dev/null", encoding="utf-8", errors="replace") as file:
            tail = [line.rstrip("\n") for line in deque(file, lines or None)]
            if as_json:
                return show_json(tail)
            for line in tail:
                show(line)
            while follow:
                follow = reader.run().pid is not None
                for line in file:
                    show(line.rstrip("\n"))
                time.sleep(0.5 if follow else 0)
    return None
