"""TensorBoard's event file, written anew at each start and whenever steps are voided."""

import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from textwrap import indent

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from appliance.recipe.loading import dump_recipe
from appliance.recipe.schema import Recipe
from appliance.report.entries import ReportEntry


class TensorBoard:
    rewritable = True

    def __init__(self, folder: Path, recipe: Recipe, tell: Callable[[str], None]) -> None:
        self._folder, self._recipe, self._tell = folder, recipe, tell

    def open(self) -> int:
        for old in self._folder.glob("events.out.tfevents.*.appliance"):
            # A running viewer may never get past a file that has gone.
            old.write_bytes(b"")
        self._file = RecordWriter((self._folder / f"events.out.tfevents.{time.time():.6f}.appliance").open("wb"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # A viewer that has read the old file then forgets what was in it.
        self._write(Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START)))
        self._alerts: tuple[int, str] = (-1, "")
        self.add(0, ReportEntry(0, time.time(), texts={"recipe": dump_recipe(self._recipe)}))
        command = shlex.join([sys.executable, "-m", "tensorboard.main", "--logdir", str(self._folder)])
        self._tell(f"See this run in TensorBoard with: {command}")
        return 0

    def add(self, position: int, entry: ReportEntry) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in entry.figures.items()])
        for tag, text in entry.texts.items():
            if entry.alert:
                # The viewer keeps one text for each tag and step.
                text = f"{self._alerts[1]}\n\n{text}" if self._alerts[0] == entry.step else text
                self._alerts = (entry.step, text)
            # Text is read as Markdown, in which only an indented block has no way out.
            summary.MergeFrom(text_pb(tag, indent(text, "    ", lambda _: True)))
        self._write(Event(wall_time=entry.time, step=entry.step, summary=summary))

    def flush(self, voided: list[int]) -> None:
        self._file.flush()

    def close(self, failed: bool) -> None:
        self._file.close()

    def _write(self, event: Event) -> None:
        self._file.write(event.SerializeToString())
