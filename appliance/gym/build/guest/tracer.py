"""Runs inside a project's tests, from Python's start, and notes which lines each test file runs, and for how long.

Unlike coverage.py, it needs nothing installed beside the project, and heeds none of the project's settings.
"""

import atexit
import json
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any


class Tracer:
    def __init__(self, root: str, tests: set[str]) -> None:
        self.lines: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        """By test file and by source file."""
        self.seconds: dict[str, float] = defaultdict(float)
        self._root, self._tests = root, tests
        self._test = ""
        self._paths: dict[str, str] = {}
        self._unseen: dict[tuple[str, str, CodeType], set[int | None]] = {}

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if (path := self._paths.get(code.co_filename)) is None:
            full = os.path.join(self._root, code.co_filename)
            path = self._paths[code.co_filename] = full[len(self._root) :] if full.startswith(self._root) else ""
        if not path:
            return None
        if path in self._tests:
            return None if self._test else self._enter(frame, path)
        if not self._test:
            return None
        if (unseen := self._unseen.get(key := (self._test, path, code))) is None:
            body = {line for *_, line in code.co_lines()} - {None, code.co_firstlineno}
            unseen = self._unseen[key] = body or {code.co_firstlineno}
        # Once every line has run, the function goes at nearly full speed.
        return self._follow(self.lines[self._test][path], unseen) if unseen else None

    def _enter(self, frame: FrameType, path: str) -> Callable[..., Any]:
        # A fixture or an inherited test lies in another file than the one that is being run.
        self._test, began = os.environ.get("PYTEST_CURRENT_TEST", path).partition("::")[0], time.monotonic()
        frame.f_trace_lines = False

        def leave(frame: FrameType, event: str, argument: object) -> Any:
            if event == "return":
                self.seconds[self._test] += time.monotonic() - began
                self._test = ""
            return leave

        return leave

    @staticmethod
    def _follow(seen: set[int], unseen: set[int | None]) -> Callable[..., Any]:
        def note(frame: FrameType, event: str, argument: object) -> Any:
            if event == "line":
                seen.add(frame.f_lineno)
                unseen.discard(frame.f_lineno)
            return note

        return note


def _start(folder: str) -> None:
    with open(f"{folder}/tests") as file:
        root, *tests = file.read().split("\0")
    tracer = Tracer(f"{root}/", set(tests))

    def write() -> None:
        sys.settrace(None)
        with open(f"{folder}/{os.getpid()}.json", "w") as file:
            print(json.dumps([tracer.lines, tracer.seconds], default=sorted), file=file)

    atexit.register(write)
    threading.settrace(tracer)
    sys.settrace(tracer)


# It is loaded in the witness's place, by the same hook.
if __name__ == "appliance_witness":
    _start(os.path.dirname(__file__))
