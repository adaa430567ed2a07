"""Runs a command, such as an installer, with a deadline, so that neither it nor its children outlive us."""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from appliance.errors import InfraError
from appliance.utils.text import one_line, without_credentials

# A watcher in the command's process group waits for the end of a pipe that only we hold, and then ends the group.
# Unlike a parent-death signal, this reaches grandchildren, and works across sudo.
_GUARD = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -TERM 0) >/dev/null 2>&1 & exec "$@" 3<&-'
_TICK_SECONDS = 1.0
_EXIT_SECONDS = 10
_QUICK_SECONDS = 30
_LINES_IN_ERROR = 15


class CommandFailed(InfraError):
    """A command ended with an error or ran out of time. The cause holds the end of its output."""


def run_command(
    what: str,
    command: Sequence[str | Path],
    *,
    seconds: float,
    env: Mapping[str, str] | None = None,
    sudo: bool = False,
    guarded: bool = True,
    report: Callable[[str], None] = lambda _line: None,
) -> list[str]:
    """Run `command` and return its lines of output, made safe to show.

    `report` gets each line, and the latest again after each quiet second. If it raises, the command is ended.
    A command that ends by itself, children and all, when its standard input closes need not be `guarded`.
    """
    script = _GUARD if guarded else 'exec "$@"'
    prefix = ["sudo", "-n"] if sudo else []
    with subprocess.Popen(
        [*prefix, "/bin/sh", "-c", script, "sh", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env,
        process_group=0,
    ) as process:
        deadline = time.monotonic() + seconds
        lines: list[str] = []
        try:
            _read_lines(process, lines, deadline, report)
            if process.wait(max(0, deadline - time.monotonic())) == 0:
                return lines
            ending = f"failed with exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            ending = f"did not finish within {seconds:g} s"
        finally:
            _end(process)
    raise CommandFailed("\n  ".join([f"{what} {ending}.", *lines[-_LINES_IN_ERROR:]]))


def _read_lines(
    process: subprocess.Popen[bytes], lines: list[str], deadline: float, report: Callable[[str], None]
) -> None:
    """Append the process's output to `lines`, until it ends or the deadline passes."""
    assert process.stdout
    pending = b""
    while time.monotonic() < deadline:
        if not select.select([process.stdout], [], [], _TICK_SECONDS)[0]:
            if process.poll() is not None:
                return  # Only something that the command left behind still holds the pipe.
            report(lines[-1] if lines else "")
            continue
        chunk = os.read(process.stdout.fileno(), 1 << 16)
        *complete, pending = (pending + (chunk or b"\n")).split(b"\n")
        for raw in complete:
            if line := one_line(without_credentials(raw.decode(errors="replace")), 500):
                lines.append(line)
                report(line)
        if not chunk:
            return


def _end(process: subprocess.Popen[bytes]) -> None:
    """End the command by closing its input, and kill its process group if that does not work."""
    assert process.stdin
    process.stdin.close()
    try:
        process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def quick_output(*command: str | Path, env: Mapping[str, str] | None = None) -> str | None:
    """Run a command that answers quickly, and return its output, or None if it fails."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, cwd="/", env=env, timeout=_QUICK_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.decode(errors="replace").strip()
