"""`python3 file_stream.py FOLDER` on a SWE-ReX server: a station's input and output, as files.

The server does nothing else while it runs a command, so no request may wait for the station. Instead the carrier
writes `in-0`, `in-1` and so on, each with how many bytes it has read and some input. `out` holds the place of the
first unread byte, whether the station has ended, and the bytes from there.
"""

import base64
import os
import select
import shutil
import subprocess
import sys
import time

_WINDOW = 1 << 20
_TICK_SECONDS, _ABANDONED_SECONDS = 0.003, 180


class _Spool:
    def __init__(self) -> None:
        self._station = subprocess.Popen([sys.executable, "-I", "bootstrap.py"], stdin=-1, stdout=-1, bufsize=0)
        assert self._station.stdin and self._station.stdout
        self._input, self._output = self._station.stdin.fileno(), self._station.stdout.fileno()
        os.set_blocking(self._input, False)
        self._unwritten, self._unread = b"", b""
        self._number = self._place = 0
        self._ended, self._heard = False, time.monotonic()

    def run(self) -> None:
        while (silence := time.monotonic() - self._heard) < _ABANDONED_SECONDS and not os.path.exists("stop"):
            before = self._place, len(self._unread), self._ended
            self._listen()
            self._exchange(_TICK_SECONDS if silence < 1 else 10 * _TICK_SECONDS)
            if before != (self._place, len(self._unread), self._ended):
                with open("next", "wb") as file:
                    file.write(b"%d %d %s" % (self._place, self._ended, base64.b64encode(self._unread)))
                os.rename("next", "out")

    def _listen(self) -> None:
        while len(self._unwritten) < _WINDOW and os.path.exists(name := f"in-{self._number}"):
            with open(name, "rb") as file:
                if not (text := file.read()).endswith(b"\n"):
                    return
            os.unlink(name)
            read, data = text.split(b" ")
            self._unread, self._place = self._unread[int(read) - self._place :], int(read)
            self._unwritten += base64.b64decode(data)
            self._number, self._heard = self._number + 1, time.monotonic()

    def _exchange(self, seconds: float) -> None:
        sources = [self._output] * (not self._ended and len(self._unread) < _WINDOW)
        readable, writable, _ = select.select(sources, [self._input] * bool(self._unwritten), [], seconds)
        if readable:
            self._unread += (chunk := os.read(self._output, _WINDOW))
            self._ended = not chunk
        if writable:
            try:
                self._unwritten = self._unwritten[os.write(self._input, self._unwritten) :]
            except BrokenPipeError:
                self._unwritten = b""


if __name__ == "__main__":
    os.chdir(folder := sys.argv[1])
    with open("out", "w") as first:
        first.write("0 0 ")
    if not os.fork():
        os.setsid()
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        try:
            _Spool().run()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
