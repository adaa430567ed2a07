"""Watches the disks that a run writes to. A full one pauses the run, and voids whatever was graded meanwhile."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from appliance.errors import ApplianceError, Interrupted
from appliance.health.rules import Finding
from appliance.sandbox.images.sizes import size_text
from appliance.store.folder import RunFolder
from appliance.utils.files import MIB
from appliance.utils.paths import home

_log = logging.getLogger(__name__)
_FULL, _RESERVE = 8 * MIB, 16 * MIB
_WRITE_SECONDS = 300


class DiskMonitor:
    def __init__(self, folder: RunFolder, min_free_gib: float) -> None:
        self.places = [folder.path, home()]
        self.floor = max(int(min_free_gib * 1024 * MIB), _FULL + 2 * _RESERVE)
        self.wanted = 0
        """What a checkpoint that is waiting to be written needs."""
        self.on_low: Callable[[Finding], None] = lambda _: None
        self._reserve = folder.path / "reserve"
        self._times_full = 0
        self._refused_at = self._refused_since = float("-inf")

    def low(self) -> Finding | None:
        free, place = self._least()
        if free >= self.floor + self.wanted:
            return None
        if free < _FULL:
            self._note_full()
        checkpoint = f" and {size_text(self.wanted)} for a checkpoint" if self.wanted else ""
        evidence = f"The disk of {place} has {size_text(free)} free. The run wants {size_text(self.floor)}{checkpoint}."
        fix = "Make room, as with `appliance images prune`, or lower health.min_free_gib."
        return Finding("disk_full", evidence, fix, pause=True)

    def check(self) -> None:
        if finding := self.low():
            self.on_low(finding)

    def holds(self, size: int) -> bool:
        return shutil.disk_usage(self.places[0]).free >= size + _FULL

    def keep_reserve(self) -> None:
        """Space that is given back when the disk is full, so that the store can still record the pause."""
        if not self.low():
            with suppress(OSError), self._reserve.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, _RESERVE)

    def release(self) -> bool:
        with suppress(OSError):
            self._reserve.unlink()
            return True
        return False

    def make_room(self) -> bool:
        """For a write to the store that was refused. Without the reserve, the whole supervisor has to wait."""
        if self._note_full():
            return True
        if time.monotonic() - self._refused_at > 10:
            self._refused_since = time.monotonic()
            _log.error("The disk is full. Waiting %d s for room to write the run's store.", _WRITE_SECONDS)
        time.sleep(0.5)
        self._refused_at = time.monotonic()
        return self._refused_at - self._refused_since < _WRITE_SECONDS

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Whatever the block found, pass or fail, is void if the disk was full at some time during it."""
        before = self._times_full
        try:
            yield
        except (ApplianceError, OSError):
            self._refuse_if_full_since(before)
            raise
        self._refuse_if_full_since(before)

    def _refuse_if_full_since(self, before: int) -> None:
        self.check()
        if self._times_full != before:
            raise Interrupted("The disk was full while this ran.")

    def _least(self) -> tuple[int, Path]:
        found = []
        for place in self.places:
            with suppress(OSError):
                # Some network file systems report no size at all.
                found += [(usage.free, place)] if (usage := shutil.disk_usage(place)).total else []
        return min(found, default=(2**80, self.places[0]))

    def _note_full(self) -> bool:
        """Whether there was a reserve to give up."""
        self._times_full += 1
        return self.release()
