"""Notices when an engine dies, and turns what Ray, Slime and Megatron raise into a cause and a fix."""

import re
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from appliance.errors import ApplianceError, InfraError
from appliance.trainers.protocol import NOT_FINITE, NOT_FINITE_FIX, SupervisorClient, is_out_of_memory, memory_cause

# Only a crash counts, since SGLang also logs shortages of memory that it survives.
_ENGINE_CRASH = re.compile(r"Scheduler hit an exception(?s:.*?)\n([\w.]+Error: .*out of memory.*)")
# Megatron checks each rank's gradient before the optimizer gets it.
_REFUSED_GRADIENT = re.compile(r"found (NaN|Inf) in local grad norm")
_LONGEST_TRACEBACK_BYTES = 1 << 16
_POLL_SECONDS = 1
_SAMPLING_MEMORY_FIX = (
    "Lower --sglang-mem-fraction-static in slime.flags by 0.1. If that is not enough, lower train.concurrency."
)
_TRAINING_MEMORY_FIX = "Lower model.context, or start again with slime.optimizer_offload = true."
SEE_THE_LOG = "See `appliance logs --trainer`."


class EngineLogs:
    """A reader of Ray's worker logs, which are the only place where an engine says that it ran out of memory."""

    def __init__(self, sockets: Path) -> None:
        self._folder = sockets / "session_latest" / "logs"
        self._sizes_read: dict[Path, int] = {}

    def memory_failure(self) -> InfraError | None:
        """Return the failure, if an engine has logged a crash for lack of memory since the last call."""
        for path in self._folder.glob("worker-*.err"):
            with suppress(OSError):
                if crash := _ENGINE_CRASH.search(self._read_new_text(path)):
                    return InfraError(memory_cause("sampling", crash[1]), _SAMPLING_MEMORY_FIX)
        return None

    def _read_new_text(self, path: Path) -> str:
        """Return what a log has gained, with enough of the text before it to hold the start of a traceback."""
        with path.open("rb") as file:
            size = path.stat().st_size
            size_read = self._sizes_read.get(path, 0)
            if size <= size_read:
                return ""
            self._sizes_read[path] = size
            file.seek(max(0, size_read - _LONGEST_TRACEBACK_BYTES))
            return file.read().decode(errors="replace")


def watch_engines(
    sockets: Path, engine_urls: Sequence[str], supervisor: SupervisorClient, shutting_down: threading.Event
) -> None:
    """Start a thread that reports an engine's death, unless the driver is shutting the engines down itself.

    The driver would notice only at the next weight update, which never comes without episodes.
    """

    def watch() -> None:
        logs = EngineLogs(sockets)
        failure = logs.memory_failure()
        while not failure:
            time.sleep(_POLL_SECONDS)
            has_died = any(map(_is_dead, engine_urls)) and not shutting_down.is_set()
            failure = logs.memory_failure()
            if has_died and not failure:
                failure = InfraError("An SGLang engine has died.", SEE_THE_LOG)
        supervisor.report_failure(failure.cause, failure.fix)

    threading.Thread(target=watch, daemon=True).start()


def explain_failure(error: Exception, sockets: Path) -> ApplianceError:
    """Return the cause and the fix to report for an exception in the driver."""
    if failure := EngineLogs(sockets).memory_failure():
        return failure
    # Ray wraps a worker's error, and puts the whole traceback into the message.
    wrapped = getattr(error, "cause", None)
    cause = wrapped if isinstance(wrapped, Exception) else error
    if isinstance(cause, ApplianceError):
        return cause
    if _REFUSED_GRADIENT.search(str(cause)):
        return InfraError(NOT_FINITE, NOT_FINITE_FIX)
    if is_out_of_memory(cause):
        return InfraError(memory_cause("training", str(cause)), _TRAINING_MEMORY_FIX)
    return InfraError(f"The trainer failed: {type(cause).__name__}: {str(cause)[:2000]}", SEE_THE_LOG)


def _is_dead(url: str) -> bool:
    """Whether an engine refuses connections. A busy one may be slow to accept, so a time-out does not count."""
    address = urlsplit(url)
    try:
        socket.create_connection((address.hostname or "", address.port or 80), timeout=5).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
