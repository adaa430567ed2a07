"""The keys that steer a run. Those that lose work ask first, and the supervisor records them all."""

import asyncio
from collections.abc import Awaitable
from typing import Protocol

from appliance.errors import ApplianceError
from appliance.records import RunState
from appliance.store.control import send_action
from appliance.tui.page import KeyCommand, Page, PageHost


class ControlHost(PageHost, Protocol):
    """What the controls need of the app, besides what a page needs."""

    read_only: bool

    @property
    def page(self) -> Page:
        """The page in front."""

    def tick(self) -> None:
        """Read the run again and redraw."""

    def run_worker(self, work: Awaitable[None], *, group: str) -> object:
        """Await `work` in the background."""


class RunControls:
    """The commands that pause, save and stop the run, cancel an episode and exclude a task."""

    def __init__(self, host: ControlHost) -> None:
        self._host = host

    def commands(self) -> list[KeyCommand]:
        return [
            KeyCommand("p", "Pause or resume the run", self._toggle_pause),
            KeyCommand("c", "Checkpoint now", lambda: self._request("checkpoint")),
            KeyCommand("S", "Stop the run", self._stop),
            KeyCommand("X", "Cancel the selected episode", self._cancel_episode),
            KeyCommand("E", "Exclude the selected task, or take it back", self._toggle_exclusion),
        ]

    def _toggle_pause(self) -> None:
        paused = self._host.watched.store.run().state == RunState.PAUSED
        self._request("resume" if paused else "pause")

    def _stop(self) -> None:
        self._request("stop", question="Save and stop the run? Running episodes are lost.")

    def _cancel_episode(self) -> None:
        episode = self._host.page.selected_episode()
        if episode is None:
            self._host.bottom_bar.show_message("Select an episode first, in Live or in a group.")
        else:
            self._request("cancel", str(episode), question=f"Cancel episode {episode}? It gets no reward.")

    def _toggle_exclusion(self) -> None:
        task = self._host.page.selected_task()
        if task is None:
            self._host.bottom_bar.show_message("Select a task, a group or an episode first.")
        elif self._host.watched.store.excluded(task):
            self._request("include", task)
        else:
            self._request("exclude", task, question=f"Exclude from training: {task}?")

    def _request(self, action: str, target: str = "", question: str = "") -> None:
        """Send an action to the supervisor and show its answer. With a `question`, the user confirms first."""
        host = self._host
        run = host.watched.run
        folder = host.watched.folder

        async def send() -> None:
            try:
                host.bottom_bar.show_message(await asyncio.to_thread(send_action, folder, action, target))
            except ApplianceError as error:
                host.bottom_bar.show_error(str(error))
            host.tick()

        def start_sending() -> None:
            host.run_worker(send(), group="controls")

        if host.read_only:
            host.bottom_bar.show_error("This view is read-only.")
        elif not run.pid:
            host.bottom_bar.show_error(f"The run is not running. `appliance resume {run.name}` starts it.")
        elif question:
            host.bottom_bar.confirm(question, start_sending)
        else:
            start_sending()
