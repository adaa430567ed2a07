"""What the GPUs and some processes are doing now."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import pynvml


@dataclass(frozen=True)
class GpuUse:
    index: int
    name: str
    used_bytes: int
    total_bytes: int
    percent: int | None
    celsius: int | None
    watts: float | None


@dataclass(frozen=True)
class ProcessUse:
    pid: int
    name: str
    command: str
    percent: float
    """Of one core, since the last reading."""
    resident_bytes: int


def gpu_use() -> list[GpuUse]:
    """All of the machine's, as nvidia-smi numbers them. One that does not answer is left out."""
    found = []
    for index in range(_gpu_count()):
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            name, memory = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle)
            rates = _if_supported(pynvml.nvmlDeviceGetUtilizationRates, handle)
            celsius = _if_supported(pynvml.nvmlDeviceGetTemperature, handle, 0)
            milliwatts = _if_supported(pynvml.nvmlDeviceGetPowerUsage, handle)
            watts = milliwatts and milliwatts / 1000
            found.append(GpuUse(index, name, memory.used, memory.total, rates and rates.gpu, celsius, watts))
    return found


@cache
def _gpu_count() -> int:
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 0


def _if_supported(reading: Callable[..., Any], *arguments: object) -> Any:
    try:
        return reading(*arguments)
    except pynvml.NVMLError:
        return None


def families(roots: Iterable[int]) -> dict[int, list[ProcessUse]]:
    """Each root with all that descend from it, parents first. psutil remembers the last reading of each process."""
    processes, children = {}, defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        processes[process.pid] = process
        children[process.info["ppid"]].append(process.pid)
    found = {}
    for root in roots:
        pids = [root] if root in processes else []
        for pid in pids:
            pids += children[pid]
        found[root] = [use for pid in pids if (use := _use(processes[pid]))]
    return found


def _use(process: psutil.Process) -> ProcessUse | None:
    try:
        with process.oneshot():
            command = " ".join(process.cmdline())[:300]
            return ProcessUse(process.pid, process.name(), command, process.cpu_percent(), process.memory_info().rss)
    except psutil.Error:
        return None
