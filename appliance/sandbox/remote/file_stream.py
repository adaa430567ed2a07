"""Turns a worker's input and output into files. It runs on a SWE-ReX server, as `python3 file_stream.py FOLDER`.

The server does nothing else while it runs a command, so no request may wait for the worker. Instead the transport
writes `in-0`, `in-1` and so on, each with how many bytes it has read and some input. `out` holds the offset of the
first unread byte, whether the worker has ended, and the bytes from there.
"""

import base64
import os
import select
import shutil
import subprocess
import sys
import time

_WINDOW_BYTES = 1 << 20
_TICK_SECONDS = 0.003
_ABANDONED_SECONDS = 180


class _FileStream:
    """A worker process, with the input that it has not taken and the output that the transport has not read."""

    def __init__(self) -> None:
        self._worker = subprocess.Popen(
            [sys.executable, "-I", "bootstrap.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        assert self._worker.stdin and self._worker.stdout
        self._input = self._worker.stdin.fileno()
        self._output = self._worker.stdout.fileno()
        os.set_blocking(self._input, False)
        self._unwritten = b""
        self._unread = b""
        self._number = self._offset = 0
        self._ended = False
        self._last_heard = time.monotonic()

    def run(self) -> None:
        while True:
            silence = time.monotonic() - self._last_heard
            if silence >= _ABANDONED_SECONDS or os.path.exists("stop"):
                return
            before = self._offset, len(self._unread), self._ended
            self._read_input_files()
            self._exchange(_TICK_SECONDS if silence < 1 else 10 * _TICK_SECONDS)
            if before != (self._offset, len(self._unread), self._ended):
                with open("next", "wb") as file:
                    file.write(b"%d %d %s" % (self._offset, self._ended, base64.b64encode(self._unread)))
                os.rename("next", "out")

    def _read_input_files(self) -> None:
        while len(self._unwritten) < _WINDOW_BYTES:
            name = f"in-{self._number}"
            if not os.path.exists(name):
                return
            with open(name, "rb") as file:
                text = file.read()
            if not text.endswith(b"\n"):
                # The server is still writing it.
                return
            os.unlink(name)
            confirmed, data = text.split(b" ")
            self._unread = self._unread[int(confirmed) - self._offset :]
            self._offset = int(confirmed)
            self._unwritten += base64.b64decode(data)
            self._number += 1
            self._last_heard = time.monotonic()

    def _exchange(self, seconds: float) -> None:
        """Write to the worker and read from it, after waiting up to `seconds` for either to be possible."""
        sources = [self._output] if not self._ended and len(self._unread) < _WINDOW_BYTES else []
        sinks = [self._input] if self._unwritten else []
        readable, writable, _ = select.select(sources, sinks, [], seconds)
        if readable:
            chunk = os.read(self._output, _WINDOW_BYTES)
            self._unread += chunk
            self._ended = not chunk
        if writable:
            try:
                self._unwritten = self._unwritten[os.write(self._input, self._unwritten) :]
            except BrokenPipeError:
                self._unwritten = b""


if __name__ == "__main__":
    folder = sys.argv[1]
    os.chdir(folder)
    with open("out", "w") as first:
        first.write("0 0 ")
    if not os.fork():
        os.setsid()
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        try:
            _FileStream().run()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
