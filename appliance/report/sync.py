"""Keeps a sink up to date with a store. The store is the only record, so a sink can always be filled again."""

from threading import Event
from typing import Protocol

from appliance.records import RunState
from appliance.report.entries import ReportEntry, entry, sources
from appliance.store.reader import Reader
from appliance.store.timeline import StoreRow

_POLL_SECONDS = 2


class Sink(Protocol):
    rewritable: bool
    """If so, it is closed and opened again when steps are voided."""

    def open(self) -> int:
        """Forget what can be forgotten. Returns the position after the last one that it still holds."""

    def add(self, position: int, entry: ReportEntry) -> None: ...

    def flush(self, voided: list[int]) -> None: ...

    def close(self, failed: bool) -> None: ...


def copy(reader: Reader, sink: Sink, ending: Event) -> None:
    """Returns once `ending` is set and the sink has everything."""
    found = sources(reader)
    seen, voided, last = set(found[: sink.open()]), _voided(found), False
    while not last:
        last = ending.is_set()
        found = sources(reader)
        if sink.rewritable and _voided(found) != voided:
            sink.close(failed=False)
            seen = set(found[: sink.open()])
        voided = _voided(found)
        for position, source in enumerate(found):
            if source not in seen and not source.voided:
                sink.add(position, entry(reader, source))
                seen.add(source)
        sink.flush(voided)
        ending.wait(_POLL_SECONDS)
    sink.close(failed=reader.get("state") == RunState.FAILED)


def _voided(found: list[StoreRow]) -> list[int]:
    return [position for position, source in enumerate(found) if source.voided]
