"""The keys that steer a run. Those that lose work ask first, and the supervisor records them all."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from appliance.errors import ApplianceError
from appliance.store.control import send_action

if TYPE_CHECKING:
    from appliance.tui.app import WatchApp


@dataclass(frozen=True)
class Controls:
    app: "WatchApp"

    def all(self) -> list[tuple[str, str, Callable[[], None]]]:
        """The key, its name in the palette, and what it does."""
        return [
            ("p", "Pause or resume the run", self._pause),
            ("c", "Checkpoint now", lambda: self._do("checkpoint")),
            (
                "S",
                "Stop the run",
                lambda: self._do("stop", question="Save and stop the run? Running episodes are lost."),
            ),
            ("X", "Cancel the selected episode", self._cancel),
            ("E", "Exclude the selected task, or take it back", self._exclude),
        ]

    def _pause(self) -> None:
        self._do("resume" if self.app.watched.store.run().state == "paused" else "pause")

    def _cancel(self) -> None:
        if (episode := self.app.page.episode_in_view()) is None:
            return self.app.prompt.say("Select an episode first, in Live or in a group.")
        return self._do("cancel", str(episode), f"Cancel episode {episode}? It gets no reward.")

    def _exclude(self) -> None:
        if (task := self.app.page.task_in_view()) is None:
            return self.app.prompt.say("Select a task, a group or an episode first.")
        if self.app.watched.store.excluded(task):
            return self._do("include", task)
        return self._do("exclude", task, f"Exclude from training: {task}?")

    def _do(self, action: str, target: str = "", question: str = "") -> None:
        app, run, folder = self.app, self.app.watched.run, self.app.watched.folder

        async def asking() -> None:
            try:
                app.prompt.say(await asyncio.to_thread(send_action, folder, action, target))
            except ApplianceError as error:
                app.prompt.say(str(error), "bold red")
            app.tick()

        def begin() -> None:
            app.run_worker(asking(), group="controls")

        if app.read_only:
            app.prompt.say("This view is read-only.", "bold red")
        elif not run.pid:
            app.prompt.say(f"The run is not running. `appliance resume {run.name}` starts it.", "bold red")
        elif question:
            app.prompt.confirm(question, begin)
        else:
            begin()
