"""Watching a run until it ends or pauses: in the TUI on a terminal, and otherwise as lines of progress."""

import sys
import time

import typer

from appliance.cli.output import say, show
from appliance.health.pilot import stored_report
from appliance.records import RunState
from appliance.store.describe import cold_line, eval_line, outcome, setup_detail, step_line
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.views import RunView, SetupView

_QUIET_SECONDS = 30
_AT_REST = [state for state in RunState if state.ended or state == RunState.PAUSED]


def attach(folder: RunFolder, tui: bool, read_only: bool = False) -> None:
    """Leaving never stops the run. Exits with the run's status if it has ended."""
    with Reader(folder) as reader:
        interrupted = False
        try:
            if tui and sys.stdin.isatty() and sys.stdout.isatty():
                from appliance.tui.app import WatchApp

                WatchApp(folder, read_only).run()
            else:
                follow_to_end(reader)
        except KeyboardInterrupt:
            interrupted = True
        run = reader.run()
        if run.state not in _AT_REST:
            say(f"The run goes on. `appliance watch {run.name}` shows it, and `appliance stop {run.name}` stops it.")
            raise typer.Exit(130 if interrupted else 0)
        for line in outcome(run, reader.evals()):
            show(line)
        if run.error:
            say(f"Error: {run.error}")
        raise typer.Exit(run.exit_code)


def follow_to_end(reader: Reader) -> None:
    """Or to a pause."""
    _Printer(reader).follow()


class _Printer:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._said: set[object] = set()
        self._said_at = time.monotonic()
        self._bar_shown = False

    def follow(self) -> None:
        run = self._reader.run()
        while run.state not in _AT_REST:
            time.sleep(0.5)
            self._report(run := self._reader.run())
        self._clear_bar()

    def _report(self, run: RunView) -> None:
        reader = self._reader
        for step in reader.setup():
            if step.started:
                self._once(("setup", step.name), step.title)
            if step.state == "running" and step.detail:
                self._progress(step)
        if cold := cold_line(run):
            self._once("cold", cold)
        # The cause of a pause is said last, with the outcome.
        alerts = [each for each in reader.alerts() if each.message != run.paused_for]
        events = [
            *((each.time, ("alert", each.id), f"Note: {each.message}") for each in alerts),
            *((each.ended, ("eval", each.id), eval_line(each)) for each in reader.evals()),
            *((each.ended, ("step", each.id), step_line(each, run.total_steps)) for each in reader.steps()),
        ]
        if (pilot := stored_report(reader.get("pilot"))) and pilot.verdict == "go" and run.step <= 1:
            self._once(
                "pilot", f"The pilot says go: {pilot.mixed_share:.0%} of {pilot.groups} groups had mixed rewards."
            )
            for text in pilot.notes:
                self._once(("pilot", text), f"Note: {text}")
        for when, key, line in sorted(events):
            if when >= run.started:
                self._once(key, line)
        if run.state == "running" and run.activity.startswith("Evaluating"):
            self._once(("evaluating", run.step), run.activity)
        if run.state == "running" and time.monotonic() - self._said_at > _QUIET_SECONDS:
            self._once(time.monotonic(), f"  {run.activity} ({len(reader.live_episodes())} episodes running)")

    def _progress(self, step: SetupView) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K  {setup_detail(step)[:76]}", end="", file=sys.stderr, flush=True)
            self._bar_shown = True
        else:
            # A log gets a line for each tenth, or for each ten seconds.
            mark = 10 * step.done // step.total if step.total else -int(time.monotonic() / 10)
            self._once(("bar", step.name, mark), f"  {setup_detail(step)}")

    def _once(self, key: object, line: str) -> None:
        if key not in self._said:
            self._said.add(key)
            self._said_at = time.monotonic()
            self._clear_bar()
            say(line)

    def _clear_bar(self) -> None:
        if self._bar_shown:
            print("\r\x1b[K", end="", file=sys.stderr)
            self._bar_shown = False
