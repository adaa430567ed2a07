"""The page of the machine's resources."""

import shutil
from collections import defaultdict

import psutil
from rich.text import Text
from textual.app import ComposeResult

from appliance.machine.usage import GpuUse, ProcessUse, gpu_use, process_trees
from appliance.store.describe import format_duration
from appliance.tui.formatting import number_text, short_size
from appliance.tui.page import Page, PageHost
from appliance.tui.widgets.pager import Line, Pager, section_lines

_ROLES = {
    "-m appliance.supervisor": "supervisor",
    "-m appliance.trainers.": "trainer",
    "guest.main()": "sandbox",
}
"""The role of a process, by a part of its command line. A trainer's worker is `appliance.trainers.<name>.worker`."""
_LISTED_FIRST = ("supervisor", "trainer")
_METER_WIDTH = 10


def process_role(process: ProcessUse) -> str:
    """What a process does for the run, or else the name of its program."""
    return next((role for sign, role in _ROLES.items() if sign in process.command), process.name)


def _meter(share: float) -> Text:
    filled = round(_METER_WIDTH * min(1, max(0, share)))
    colour = "red" if share > 0.95 else "cyan"
    return Text.assemble(("█" * filled, colour), ("░" * (_METER_WIDTH - filled), "dim"))


def _space_line(name: str, used_share: float, free_bytes: int, total_bytes: int) -> Text:
    free = f" {short_size(free_bytes)} free of {short_size(total_bytes)}"
    return Text.assemble(f"{name:<8}", _meter(used_share), free)


def _gpu_line(gpu: GpuUse, role: str) -> Text:
    return Text.assemble(
        f"{gpu.index} {role:<5} ",
        _meter((gpu.percent or 0) / 100),
        f" {number_text(gpu.percent).plain:>3}%  ",
        _meter(gpu.used_bytes / (gpu.total_bytes or 1)),
        f" {short_size(gpu.used_bytes):>4}/{short_size(gpu.total_bytes)}",
        f" {number_text(gpu.celsius).plain:>3}°C",
        f" {number_text(gpu.watts, '.0f').plain:>4} W",
        f"  {gpu.name.removeprefix('NVIDIA ')}",
    )


def _process_lines(processes: list[ProcessUse]) -> list[Line]:
    """A line for each role, with the count, the CPU use and the memory of its processes."""
    if not processes:
        return [("None.", "dim")]
    by_role = defaultdict(list)
    for process in processes:
        by_role[process_role(process)].append(process)
    lines: list[Line] = [("count    CPU  memory  name", "bold dim")]
    for role in sorted(by_role, key=lambda role: (role not in _LISTED_FIRST, role)):
        percent = sum(process.percent for process in by_role[role])
        memory = short_size(sum(process.resident_bytes for process in by_role[role]))
        lines.append((f"{len(by_role[role]):>5} {percent:>5.0f}% {memory:>7}  {role}", ""))
    return lines


class SystemPage(Page):
    """The use of the GPUs, the CPU, memory and disk, with the engine's queue and the run's processes."""

    HINTS = (("↑↓", "scroll"), ("/", "search"))
    label = "System"

    def __init__(self, host: PageHost) -> None:
        super().__init__(host)
        self._pager = self.main = Pager("This machine")

    def compose(self) -> ComposeResult:
        yield self._pager

    def load(self) -> None:
        pid = self.watched.run.pid

        def measure() -> tuple[list[GpuUse], list[ProcessUse]]:
            processes = process_trees([pid])[pid] if pid else []
            return gpu_use(), processes

        self.read_in_background(measure, self._show_use)

    def _show_use(self, use: tuple[list[GpuUse], list[ProcessUse]]) -> None:
        gpus, processes = use
        sections = {
            "GPUs": self._gpu_lines(gpus),
            "Host": self._host_lines(),
            "Engine": self._engine_lines(),
            "The run's processes": _process_lines(processes),
        }
        self._pager.show(section_lines(sections))

    def _gpu_lines(self, gpus: list[GpuUse]) -> list[Line]:
        if not gpus:
            return [("The NVIDIA driver shows none.", "dim")]
        roles = self.watched.gpu_roles
        return [_gpu_line(gpu, roles.get(gpu.index, "-")) for gpu in gpus]

    def _host_lines(self) -> list[Line]:
        cpu_percent = psutil.cpu_percent()
        memory = psutil.virtual_memory()
        disk = shutil.disk_usage(self.watched.folder.path)
        return [
            Text.assemble("CPU     ", _meter(cpu_percent / 100), f" {cpu_percent:.0f}% of {psutil.cpu_count()} cores"),
            _space_line("memory", memory.percent / 100, memory.available, memory.total),
            _space_line("disk", 1 - disk.free / disk.total, disk.free, disk.total),
            *self._disk_forecast_lines(),
        ]

    def _disk_forecast_lines(self) -> list[Line]:
        heartbeat = self.watched.heartbeat
        if not heartbeat:
            return []
        if heartbeat.bytes_per_second is None:
            return [("A disk forecast needs ten minutes of training.", "dim")]
        seconds_to_full = self.watched.seconds_until_disk_full
        if seconds_to_full is None:
            return [("The disk is not filling.", "dim")]
        rate = short_size(3600 * heartbeat.bytes_per_second)
        forecast = f"At {rate} an hour, the disk is full in about {format_duration(seconds_to_full)}"
        if seconds_to_full < (self.watched.seconds_left or 0):
            return [(f"{forecast}, BEFORE the run ends.", "bold red")]
        return [(f"{forecast}.", "")]

    def _engine_lines(self) -> list[Line]:
        heartbeat = self.watched.heartbeat
        if not heartbeat:
            return [("The run is not running.", "dim")]
        text = f"Requests in its queue or being sampled: {heartbeat.requests}."
        if heartbeat.updating:
            text += " New ones wait for a weight update."
        return [(text, "")]
