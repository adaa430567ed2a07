"""The `watch` command, and the commands that steer a live run: `pause`, `checkpoint` and `stop`."""

from typing import Annotated

import typer

from appliance.cli.options import RunName
from appliance.cli.output import say, show


def watch(
    run: RunName = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Turn off the keys that steer the run.")] = False,
) -> None:
    """Show a run as it goes. Leaving does not stop it."""
    from appliance.cli.follow import attach
    from appliance.store.folder import find_run

    attach(find_run(run), tui=True, read_only=read_only)


def pause(run: RunName = None) -> None:
    """Save, and hold every episode with its clock stopped until `resume`. The GPUs stay held."""
    from appliance.store.control import send_action
    from appliance.store.folder import find_run

    show(send_action(find_run(run), "pause"))


def checkpoint(run: RunName = None) -> None:
    """Save a checkpoint as soon as the trainer is between steps, and go on."""
    from appliance.store.control import send_action
    from appliance.store.folder import find_run

    show(send_action(find_run(run), "checkpoint"))


def stop(
    run: RunName = None,
    wait: Annotated[bool, typer.Option(help="Wait until the checkpoint is written and the run has ended.")] = True,
) -> None:
    """Finish the step being trained, save a checkpoint and end the run."""
    from appliance.store.describe import outcome_lines
    from appliance.store.folder import find_run
    from appliance.store.reader import Reader
    from appliance.supervisor.launch import ask_to_stop, wait_for_end

    with Reader(find_run(run)) as reader:
        view = reader.run()
        if view.pid:
            say(f"Stopping the run {view.name}.")
            ask_to_stop(view.pid)
            if not wait:
                return
        for line in outcome_lines(wait_for_end(reader), reader.evals()):
            show(line)
