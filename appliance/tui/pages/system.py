"""GPUs, the engine's queue, the disk and the run's processes."""

import shutil
from collections import defaultdict

import psutil
from rich.text import Text
from textual.app import ComposeResult

from appliance.machine.usage import GpuUse, ProcessUse, families, gpu_use
from appliance.store.describe import duration
from appliance.tui.evidence import heading
from appliance.tui.formatting import number, size
from appliance.tui.page import Page
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.pager import Line, Pager


def _meter(share: float) -> Text:
    filled = round(10 * min(1, max(0, share)))
    return Text.assemble(("█" * filled, "red" if share > 0.95 else "cyan"), ("░" * (10 - filled), "dim"))


class System(Page):
    HINTS = (("↑↓", "scroll"), ("/", "search"))
    crumb = "System"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self._pager = self.main = Pager("This machine")

    def compose(self) -> ComposeResult:
        yield self._pager

    def load(self) -> None:
        pid = self.watched.run.pid
        self.in_background(lambda: (gpu_use(), families([pid])[pid] if pid else []), self._show)

    def _show(self, found: tuple[list[GpuUse], list[ProcessUse]]) -> None:
        sections = {"GPUs": self._gpus(found[0]), "Host": self._host(), "Engine": self._engine()}
        sections["The run's processes"] = self._processes(found[1])
        self._pager.show([line for title, lines in sections.items() for line in (heading(title), *lines, Text())][:-1])

    def _gpus(self, gpus: list[GpuUse]) -> list[Line]:
        roles = self.watched.gpu_roles
        return [
            Text.assemble(
                *(f"{gpu.index} {roles.get(gpu.index, '-'):<5} ", _meter((gpu.percent or 0) / 100)),
                *(f" {number(gpu.percent).plain:>3}%  ", _meter(gpu.used_bytes / (gpu.total_bytes or 1))),
                f" {size(gpu.used_bytes):>4}/{size(gpu.total_bytes)} {number(gpu.celsius).plain:>3}°C",
                f" {number(gpu.watts, '.0f').plain:>4} W  {gpu.name.removeprefix('NVIDIA ')}",
            )
            for gpu in gpus
        ] or [("The NVIDIA driver shows none.", "dim")]

    def _host(self) -> list[Line]:
        watched, busy, memory = self.watched, psutil.cpu_percent(), psutil.virtual_memory()
        disk, lasts, pulse = shutil.disk_usage(watched.folder.path), watched.seconds_of_disk, watched.pulse
        forecast: Line = ("", "")
        if lasts is not None and pulse and pulse.bytes_per_second:
            early = lasts < (watched.seconds_left or 0)
            rate = f"At {size(3600 * pulse.bytes_per_second)} an hour, the disk is full in about {duration(lasts)}"
            forecast = (f"{rate}{', BEFORE the run ends' * early}.", "bold red" * early)
        elif pulse:
            steady = pulse.bytes_per_second is not None
            forecast = (
                "The disk is not filling." if steady else "A disk forecast needs ten minutes of training.",
                "dim",
            )
        return [
            Text.assemble("CPU     ", _meter(busy / 100), f" {busy:.0f}% of {psutil.cpu_count()} cores"),
            Text.assemble(
                "memory  ", _meter(memory.percent / 100), f" {size(memory.available)} free of {size(memory.total)}"
            ),
            Text.assemble(
                "disk    ", _meter(1 - disk.free / disk.total), f" {size(disk.free)} free of {size(disk.total)}"
            ),
            *[forecast] * bool(pulse),
        ]

    def _engine(self) -> list[Line]:
        if not (pulse := self.watched.pulse):
            return [("The run is not running.", "dim")]
        held = " New ones wait for a weight update." * pulse.updating
        return [(f"Requests in its queue or being sampled: {pulse.requests}.{held}", "")]

    def _processes(self, family: list[ProcessUse]) -> list[Line]:
        kinds = defaultdict(list)
        for each in family:
            part = next((part for part in ("supervisor", "trainers") if f"-m appliance.{part}" in each.command), "")
            kinds[part.removesuffix("s") or ("sandbox" if "import guest" in each.command else each.name)].append(each)
        rows: list[Line] = []
        for name, same in sorted(kinds.items(), key=lambda kind: (kind[0] not in ("supervisor", "trainer"), kind[0])):
            percent, resident = sum(each.percent for each in same), sum(each.resident_bytes for each in same)
            rows.append((f"{len(same):>5} {percent:>5.0f}% {size(resident):>7}  {name}", ""))
        return [("count    CPU  memory  name", "bold dim"), *rows] if rows else [("None.", "dim")]
