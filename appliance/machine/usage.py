"""Reads the present load of the GPUs and of process trees, for the TUI."""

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
    """A reading of one GPU's memory, load, temperature and power. What the GPU does not report is None."""

    index: int
    name: str
    used_bytes: int
    total_bytes: int
    percent: int | None
    celsius: int | None
    watts: float | None


@dataclass(frozen=True)
class ProcessUse:
    """A reading of one process's CPU load and memory."""

    pid: int
    name: str
    command: str
    percent: float
    """Its load in percent of one core, since the last reading."""
    resident_bytes: int


def gpu_use() -> list[GpuUse]:
    """Read all of the machine's GPUs, in nvidia-smi's order. One that does not answer is left out."""
    readings = []
    for index in range(_gpu_count()):
        with suppress(pynvml.NVMLError):
            readings.append(_read_gpu(index))
    return readings


def _read_gpu(index: int) -> GpuUse:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    rates = _if_supported(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _if_supported(pynvml.nvmlDeviceGetPowerUsage, handle)
    return GpuUse(
        index=index,
        name=pynvml.nvmlDeviceGetName(handle),
        used_bytes=memory.used,
        total_bytes=memory.total,
        percent=None if rates is None else rates.gpu,
        celsius=_if_supported(pynvml.nvmlDeviceGetTemperature, handle, 0),
        watts=None if milliwatts is None else milliwatts / 1000,
    )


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


def process_trees(roots: Iterable[int]) -> dict[int, list[ProcessUse]]:
    """Read each root process and its descendants, parents first. psutil remembers each process's last reading."""
    processes = {}
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        processes[process.pid] = process
        children[process.info["ppid"]].append(process.pid)
    trees = {}
    for root in roots:
        pids = [root] if root in processes else []
        for pid in pids:
            pids += children[pid]
        trees[root] = [reading for pid in pids if (reading := _read_process(processes[pid]))]
    return trees


def _read_process(process: psutil.Process) -> ProcessUse | None:
    try:
        with process.oneshot():
            return ProcessUse(
                pid=process.pid,
                name=process.name(),
                command=" ".join(process.cmdline())[:300],
                percent=process.cpu_percent(),
                resident_bytes=process.memory_info().rss,
            )
    except psutil.Error:
        return None
