"""The lines above every page: is the run alive, when will it finish, and where am I."""

import time
from collections.abc import Sequence

from rich.text import Text

from appliance.records import RunState
from appliance.store.describe import duration
from appliance.tui.formatting import size
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.panel import fitted
from appliance.utils.text import as_launched, one_line

_COLOURS = {RunState.FAILED: "red", RunState.RUNNING: "green", RunState.FINISHED: "cyan"}


def status_line(watched: WatchedRun, read_only: bool, width: int) -> Text:
    run, left, disk = watched.run, watched.seconds_left, watched.seconds_of_disk
    state = Text.assemble((f" {run.state.upper()} ", f"bold reverse {_COLOURS.get(run.state, 'yellow')}"))
    parts = [Text(f"step {run.step}/{run.total_steps}")]
    if watched.silence:
        parts.append(Text(f"NO PULSE for {duration(watched.silence)}", "bold red"))
    parts += [Text("read-only", "italic")] * read_only
    if left is not None:
        parts.append(Text(f"ETA {duration(left)}"))
    if disk is not None and disk < (left or 0):
        parts.append(Text(f"DISK FULL in {duration(disk)}", "bold red"))
    if run.started and (run.pid or run.ended):
        parts.append(Text(f"{'up' if run.pid else 'ran'} {duration((run.ended or time.time()) - run.started)}"))
    parts.append(Text(f"checkpoint {run.checkpoint_step or 'none'}"))
    if watched.pulse:
        parts.append(Text(f"disk {size(watched.pulse.free_bytes)}"))
    name = Text(one_line(run.name), "bold")
    name.truncate(max(12, width // 3), overflow="ellipsis")
    line = Text.assemble(state, " ", name)
    for part in parts:
        if line.cell_len + part.cell_len + 2 <= width:
            line.append("  ").append_text(part)
    return line


def tab_line(tabs: Sequence[tuple[str, str]], current: str, width: int) -> Text:
    names = [Text(f"[{key} {name}]", "bold cyan") if name == current else Text(f"{key} {name}") for key, name in tabs]
    return Text.assemble(" ", Text("  " if width >= 90 else " ").join(names))


def crumb_line(crumbs: Sequence[str], width: int) -> Text:
    *above, here = (one_line(each, 80) for each in crumbs)
    path = "".join(f"{each} › " for each in above)
    room = width - len(here) - 2
    return fitted(
        Text.assemble(
            " ", (path if len(path) <= room else f"…{path[-max(2, room) + 1 :]}", "dim"), (here, "bold cyan")
        ),
        width,
    )


def banner_lines(watched: WatchedRun, width: int) -> list[Text]:
    """Why the run is not training, and what to do about it."""
    run = watched.run
    resume = as_launched(f"`appliance resume {run.name}`")
    if run.state == RunState.PAUSED:
        cause, _, fix = as_launched(run.paused_for).partition("\nFix: ")
        lines = [(text, style) for text, style in ((cause, "bold red"), (fix and f"Fix: {fix}", "red")) if text]
        lines += [(f"Paused. p, or {resume}, lets it go on.", "yellow"), (as_launched(run.pause_means), "yellow")]
    elif run.state in (RunState.STOPPED, RunState.FAILED):
        cause, _, fix = as_launched(run.error).partition("\nFix: ")
        wrapped = one_line(cause, 2000)
        lines = [(wrapped[start : start + width - 2], "bold red") for start in (0, width - 2) if wrapped[start:]]
        lines += [(f"Fix: {fix}", "red")] * (bool(fix) and fix != resume)
        lines.append((f"{resume} goes on from step {run.checkpoint_step or 0}.", "yellow"))
    else:
        lines = []
    return [fitted(Text(f" {one_line(text, 1000)}", style), width) for text, style in lines]
