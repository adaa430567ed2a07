"""The few files that the broker opens for a confined program. Landlock judges every other `open`."""

import os
import re
from contextlib import suppress

from appliance.sandbox.guest.confinement.kernel import Call
from appliance.sandbox.guest.confinement.processes import Processes
from appliance.sandbox.guest.confinement.request import Request

_LOADER = re.compile(rb"/tmp/prooted-\d+-\w+")
_MACHINE_FILE = re.compile(
    rb"/proc/(cpuinfo|meminfo|stat|vmstat|uptime|loadavg|version|filesystems|sys/(kernel|vm|fs)(/[a-z_-]+)+)"
)
_PROCESS_FILE = re.compile(
    rb"/proc/(?P<process>\d{1,7}|self)/(?P<name>(task/\d+/)?(auxv|cgroup|cmdline|comm|environ|fdinfo/\d+|io|limits|maps"
    rb"|mountinfo|mounts|smaps|smaps_rollup|stat|statm|status))"
)


def open_file(request: Request, processes: Processes, loader_folder: str) -> None:
    """Open proot's loader, or a file of /proc that describes the machine or a command. Let any other call go on."""
    position = 1 if request.call == Call.OPENAT else 0
    flags = request.integer(position + 1)
    descriptor = None
    with suppress(OSError):
        path = request.path(position)
        if not flags & os.O_CREAT:
            descriptor = _open_in_proc(path, request.thread, processes)
        elif request.thread == processes.child and loader_folder and _LOADER.fullmatch(path):
            # proot asks the descriptor where the file is.
            descriptor = os.open(f"{loader_folder}/loader", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    if descriptor is None:
        request.let_go_on()
        return
    try:
        request.finish_with(descriptor, flags)
    finally:
        os.close(descriptor)


def _open_in_proc(path: bytes, caller: int, processes: Processes) -> int | None:
    if _MACHINE_FILE.fullmatch(path):
        return os.open(path, os.O_RDONLY)
    match = _PROCESS_FILE.fullmatch(path)
    if not match:
        return None
    process = caller if match["process"] == b"self" else int(match["process"])
    # The folder is opened before the check, since it stays with its process if the id is used again.
    folder = os.open(f"/proc/{process}", os.O_PATH)
    try:
        may_read = process == caller or processes.is_command(process)
        return os.open(match["name"], os.O_RDONLY, dir_fd=folder) if may_read else None
    finally:
        os.close(folder)
