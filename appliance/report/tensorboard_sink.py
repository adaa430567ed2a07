"""The sink for TensorBoard."""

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


class TensorBoardSink:
    """Writes a TensorBoard event file, anew at each start and whenever steps are voided."""

    rewritable = True

    def __init__(self, folder: Path, recipe: Recipe, tell: Callable[[str], None]) -> None:
        self._folder = folder
        self._recipe = recipe
        self._tell = tell

    def open(self) -> int:
        for old in self._folder.glob("events.out.tfevents.*.appliance"):
            # It is emptied and not deleted, since a running viewer may never get past a file that has gone.
            old.write_bytes(b"")
        self._file = RecordWriter((self._folder / f"events.out.tfevents.{time.time():.6f}.appliance").open("wb"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # A viewer that has read the old file then forgets what was in it.
        self._write(Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START)))
        self._alert_step = -1
        self._alert_text = ""
        self.add(0, ReportEntry(0, time.time(), texts={"recipe": dump_recipe(self._recipe)}))
        command = shlex.join([sys.executable, "-m", "tensorboard.main", "--logdir", str(self._folder)])
        self._tell(f"See this run in TensorBoard with: {command}")
        return 0

    def add(self, position: int, entry: ReportEntry) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in entry.metrics.items()])
        for tag, text in entry.texts.items():
            if entry.alert:
                # The viewer keeps one text for each tag and step, so a step's alerts are joined.
                if self._alert_step == entry.step:
                    text = f"{self._alert_text}\n\n{text}"
                self._alert_step = entry.step
                self._alert_text = text
            # The viewer reads Markdown, and an indented block is the only kind that no text can break out of.
            summary.MergeFrom(text_pb(tag, indent(text, "    ", lambda _: True)))
        self._write(Event(wall_time=entry.time, step=entry.step, summary=summary))

    def flush(self, voided: list[int]) -> None:
        self._file.flush()

    def close(self, failed: bool) -> None:
        self._file.close()

    def _write(self, event: Event) -> None:
        self._file.write(event.SerializeToString())
