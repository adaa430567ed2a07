"""Keeping a sink up to date with a store. The store is the only record, so a sink can always be filled again."""

from threading import Event
from typing import Protocol

from appliance.records import RunState
from appliance.report.entries import ReportEntry, read_entry, reported_rows
from appliance.store.reader import Reader
from appliance.store.timeline import StoreRow

_POLL_SECONDS = 2


class Sink(Protocol):
    """A place that a run is reported to. An entry's position is its index in the store's timeline."""

    rewritable: bool
    """Whether the sink can forget entries. If so, it is closed and opened again when steps are voided."""

    def open(self) -> int:
        """Forget what can be forgotten. Returns the position after the last one that the sink still holds."""

    def add(self, position: int, entry: ReportEntry) -> None: ...

    def flush(self, voided: list[int]) -> None:
        """Write out what was added. `voided` are the positions of all voided rows."""

    def close(self, failed: bool) -> None: ...


def sync_sink(reader: Reader, sink: Sink, ending: Event) -> None:
    """Copy the store's rows to the sink as they appear. Returns once `ending` is set and the sink has everything."""
    rows = reported_rows(reader)
    sent = set(rows[: sink.open()])
    voided = _voided_positions(rows)
    is_last_round = False
    while not is_last_round:
        is_last_round = ending.is_set()
        rows = reported_rows(reader)
        if sink.rewritable and _voided_positions(rows) != voided:
            sink.close(failed=False)
            sent = set(rows[: sink.open()])
        voided = _voided_positions(rows)
        for position, row in enumerate(rows):
            if row not in sent and not row.voided:
                sink.add(position, read_entry(reader, row))
                sent.add(row)
        sink.flush(voided)
        ending.wait(_POLL_SECONDS)
    sink.close(failed=reader.get("state") == RunState.FAILED)


def _voided_positions(rows: list[StoreRow]) -> list[int]:
    return [position for position, row in enumerate(rows) if row.voided]
