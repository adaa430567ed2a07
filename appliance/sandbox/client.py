"""What the host can ask of a sandbox. Whatever comes back is untrusted data."""

import asyncio
import json
import math
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from appliance.errors import SandboxError
from appliance.records import REGULAR, FileChange
from appliance.sandbox.cores import core_variables
from appliance.sandbox.faults import refuse_if_exhausted
from appliance.sandbox.pipe import MAX_CHANGED_FILES, Channel, Pipe
from appliance.utils.files import MIB
from appliance.utils.run_tag import tag_variables
from appliance.utils.text import one_line

GUEST = Path(__file__).with_name("guest") / "main.py"
MAX_CHANGE_BYTES = 32 * MIB
_PIECE_BYTES = 16 * MIB
_LAST_WORDS_BYTES = 8192
# SIGKILL and SIGTERM, as the guest and a shell report them, and what bash says of a child on the way.
_SIGNALLED, _KILLED_CHILD = (-9, -15, 137, 143), re.compile(rb": line \d+: +\d+ Killed ")
_DYING_SECONDS = 2
"""An agent program ends many commands of its own. Only a signal this close to its own end can have caused that."""

on_open: "ContextVar[Callable[[Sandbox], None]]" = ContextVar("on_open", default=lambda _: None)
"""Hears of each sandbox that the current task opens, however deep in a runtime or the grader."""


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: int
    output_bytes: int
    processes: int
    cores: int = 2


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    output: str
    """Standard output and standard error together."""
    limit: str
    """The limit that ended the command: `time`, `memory`, `output` or `processes`. Empty if it ended by itself."""


class Sandbox:
    """A private copy of a task's repository. Paths are relative to it, and one call runs at a time."""

    def __init__(self, channel: Channel, limits: Limits) -> None:
        self.channel = channel
        self.limits = limits
        self.current_command = ""
        """What runs in it now."""
        self.killed_from_outside = False
        """Whether a signal from outside, as far as we know, has ended one of its commands."""
        self.variables: Mapping[str, str] = {}
        self.ignore_rules: dict[str, bytes] = {}
        self.tracked: frozenset[str] | None = None
        """Files that count although a rule ignores them. By default, those that were there at the mark."""

    async def run(self, command: str, timeout: float | None = None) -> CommandResult:
        """Run a shell command. Whatever it leaves in the background ends with it."""
        return (await self.run_reporting(command, timeout, ""))[0]

    async def run_reporting(self, command: str, timeout: float | None, fifo: str) -> tuple[CommandResult, bytes]:
        limits = self.limits
        seconds = limits.seconds if timeout is None else timeout
        numbers = (seconds, limits.output_bytes, limits.memory_bytes, limits.processes)
        self.current_command = command
        try:
            answer = await self.call("run", command, fifo, *map(str, numbers), seconds=seconds)
        finally:
            self.current_command = ""
        code, limit, output, report, since_signal = answer
        return self._result(code, output, limit, own_signal=math.isfinite(float(since_signal))), report

    async def watch_signals(self) -> None:
        """From now on, a command that the sandbox kills itself is not `killed_from_outside`. An old kernel cannot tell."""
        with suppress(OSError):
            await self.call("watch_signals")

    async def forward(self, socket: str) -> int:
        """A loopback port that leads to the Unix socket `socket` during the next `run_agent`."""
        return int((await self.call("forward", socket))[0])

    async def run_agent(self, command: str, variables: Mapping[str, str], seconds: float) -> CommandResult:
        """`variables` are added to the task's. Only the end of the output is kept."""
        numbers = (seconds, _LAST_WORDS_BYTES, self.limits.memory_bytes, self.limits.processes)
        added = map("=".join, variables.items())
        answer = await self.call("run", command, "", *map(str, numbers), *added, seconds=seconds)
        code, limit, output, _, since_signal = answer
        return self._result(code, output, limit, own_signal=float(since_signal) < _DYING_SECONDS)

    def _result(self, code: bytes, output: bytes, limit: bytes, own_signal: bool) -> CommandResult:
        self.killed_from_outside |= not (limit or own_signal) and (
            int(code) in _SIGNALLED or bool(_KILLED_CHILD.search(output))
        )
        return CommandResult(int(code), output.decode(errors="replace"), limit.decode())

    async def read_text(self, path: str) -> str:
        found = await self.read_file(path)
        if not found.mode:
            raise FileNotFoundError(f"There is no file {path!r} in the sandbox.")
        return found.data.decode(errors="surrogateescape")

    async def write_text(self, path: str, text: str) -> None:
        mode = (await self.read_file(path)).mode
        data = text.encode(errors="surrogateescape")
        await self.apply([FileChange(path, mode if mode & 0o777 else REGULAR, data)])

    async def read_file(self, path: str) -> FileChange:
        mode, data = await self.call("read", inside(path), str(MAX_CHANGE_BYTES))
        return FileChange(path, int(mode, 8), data)

    async def apply(self, changes: Iterable[FileChange]) -> None:
        # Removals come first, since a file may take the place of a folder.
        ordered = sorted(changes, key=lambda each: bool(each.mode))
        await self.write_anywhere(*(replace(change, path=inside(change.path)) for change in ordered))

    async def side_folder(self, files: Mapping[str, bytes]) -> str:
        return os.fsdecode((await self.call("side_folder", *(part for file in files.items() for part in file)))[0])

    async def configure(self, folder: str, variables: Mapping[str, str], in_memory: Sequence[str] = ()) -> None:
        variables = {**core_variables(self.limits.cores), **variables}
        await self.call("configure", folder, " ".join(in_memory), *map("=".join, variables.items()))
        self.variables = variables

    async def write_anywhere(self, *files: FileChange) -> None:
        """Write or remove anywhere in the sandbox."""
        for start in range(0, len(files), MAX_CHANGED_FILES):
            parts: list[str | bytes] = []
            for file in files[start : start + MAX_CHANGED_FILES]:
                parts += [file.path, f"{file.mode:o}", file.data]
            await self.call("write", *parts)

    async def read_pieces(self, path: str) -> AsyncIterator[bytes]:
        """A file of any size, from anywhere in the sandbox."""
        offset = 0
        while piece := (await self.call("piece", path, str(offset), str(_PIECE_BYTES)))[0]:
            offset += len(piece)
            yield piece

    async def mark_unchanged(self) -> list[str]:
        """Take the files as they are for unchanged. Returns the path of each .git."""
        histories, *rules = await self.call("mark")
        # The rules are kept here, because the agent can change those in the sandbox.
        self.ignore_rules = dict(zip(map(inside, map(os.fsdecode, rules[::2])), rules[1::2], strict=True))
        return split_paths(histories)

    async def touched_paths(self) -> tuple[list[str], list[str]]:
        """The paths that changed since the mark: those that were there then, and the new ones."""
        old, new = await self.call("touched")
        return split_paths(old), split_paths(new)

    async def sizes(self, paths: Sequence[str]) -> dict[str, int]:
        (sizes,) = await self.call("sizes", "\0".join(paths))
        return dict(zip(paths, map(int, sizes.split()), strict=False))

    async def digests(self, paths: Sequence[str]) -> dict[str, bytes]:
        (digests,) = await self.call("digests", "\0".join(paths), seconds=self.limits.seconds)
        return dict(zip(paths, digests.split(), strict=False))

    async def contents(self, paths: Sequence[str]) -> list[FileChange]:
        if len(paths) > MAX_CHANGED_FILES:
            raise OSError(f"More than {MAX_CHANGED_FILES} files have changed.")
        parts = await self.call("contents", str(MAX_CHANGE_BYTES), *map(inside, paths))
        triples = zip(paths, parts[0::2], parts[1::2], strict=True)
        return [FileChange(path, int(mode, 8), data) for path, mode, data in triples]

    async def call(self, name: str, *arguments: str | bytes, seconds: float = 0) -> list[bytes]:
        """Raises `OSError` if the guest refuses, and `SandboxError` if it is gone."""
        answer = await self.channel.ask([os.fsencode(part) for part in (name, *arguments)], seconds)
        if answer[0] != b"ok":
            said = answer[-1].decode(errors="replace")
            # The rest is a path, which an agent may have chosen.
            refuse_if_exhausted(said.partition(": ")[0])
            raise OSError(one_line(said))
        return answer[1:]

    def export_state(self) -> list[bytes]:
        """What its runtime has left here, for the `Sandbox` that stands for it on another machine."""
        tracked = None if self.tracked is None else list(self.tracked)
        return [json.dumps([self.variables, tracked, list(self.ignore_rules)]).encode(), *self.ignore_rules.values()]

    def import_state(self, state: Sequence[bytes]) -> None:
        self.variables, tracked, paths = json.loads(state[0])
        self.tracked = None if tracked is None else frozenset(tracked)
        self.ignore_rules = dict(zip(map(inside, paths), state[1:], strict=True))


def inside(path: str) -> str:
    """`path` in its plain form, if it stays inside the workspace."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if path.startswith("/") or ".." in names or not names or "\0" in path:
        raise OSError(f"{one_line(path)!r} is not a path inside the repository.")
    return "/".join(names)


def split_paths(joined: bytes) -> list[str]:
    return [inside(os.fsdecode(path)) for path in joined.split(b"\0") if path]


@asynccontextmanager
async def start_guest(
    command: Sequence[str], limits: Limits, environment: Mapping[str, str], **options: Any
) -> AsyncIterator[Sandbox]:
    """The guest may still be starting. The first call waits for it."""
    options |= dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    # asyncio can wait for ever for a process whose start it has cancelled, so a start always runs to its end.
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *command, env={**environment, **tag_variables()}, cwd="/", start_new_session=True, **options
        )
    )
    try:
        try:
            sandbox = Sandbox(Pipe(await asyncio.shield(starting)), limits)
        except OSError as error:
            raise SandboxError(f"Cannot start {command[0]}: {error}") from error
        on_open.get()(sandbox)
        yield sandbox
    finally:
        await asyncio.shield(_end(starting))


async def _end(starting: asyncio.Future[asyncio.subprocess.Process]) -> None:
    with suppress(OSError):
        process = await starting
        assert process.stdin
        process.stdin.close()
        try:
            async with asyncio.timeout(10):
                await process.wait()
        except TimeoutError:
            process.kill()
