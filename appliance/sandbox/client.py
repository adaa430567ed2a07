"""`Sandbox`, the host's client for the guest process in a sandbox. Whatever the guest answers is untrusted data."""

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
from appliance.sandbox.faults import raise_if_exhausted
from appliance.sandbox.pipe import MAX_CHANGED_FILES, Channel, GuestPipe
from appliance.utils.files import MIB
from appliance.utils.run_tag import tag_variables
from appliance.utils.text import one_line

GUEST = Path(__file__).with_name("guest") / "main.py"
MAX_CHANGE_BYTES = 32 * MIB
_PIECE_BYTES = 16 * MIB
_AGENT_OUTPUT_BYTES = 8192
_SIGNAL_EXIT_CODES = (-9, -15, 137, 143)
"""SIGKILL and SIGTERM, as the guest and a shell report them."""
_KILLED_CHILD = re.compile(rb": line \d+: +\d+ Killed ")
"""What bash prints when one of its children is killed."""
_OWN_SIGNAL_SECONDS = 2
"""How soon after a signal of its own an agent program must end, for that signal to count as the cause.

An agent program kills many of its own commands, so an earlier signal says nothing.
"""

on_open: "ContextVar[Callable[[Sandbox], None]]" = ContextVar("on_open", default=lambda _: None)
"""A callback for each sandbox that the current task opens, however deep in a runtime or the grader."""


@dataclass(frozen=True)
class Limits:
    """The resources that one command in a sandbox may use."""

    seconds: float
    memory_bytes: int
    output_bytes: int
    processes: int
    cores: int = 2
    test_seconds: float = 0
    """The hidden tests get so long, if that is more than `seconds`."""


@dataclass(frozen=True)
class CommandResult:
    """The exit code and output of a command in a sandbox."""

    exit_code: int
    output: str
    """Standard output and standard error together."""
    limit: str
    """The limit that ended the command: `time`, `memory`, `output` or `processes`. Empty if it ended by itself."""


class Sandbox:
    """A private copy of a task's repository, in which commands run.

    Agents are promised only `run`, `read_text` and `write_text`. The other members serve the runtimes, the grader and
    the rest of the appliance, and may change.

    Paths are relative to the repository, and one call runs at a time.
    """

    def __init__(self, channel: Channel, limits: Limits) -> None:
        self.channel = channel
        self.limits = limits
        self.current_command = ""
        """The command that is running now, if any."""
        self.killed_from_outside = False
        """Whether a signal from outside, as far as we know, has ended one of its commands."""
        self.variables: Mapping[str, str] = {}
        """The environment of its commands."""
        self.ignore_rules: dict[str, bytes] = {}
        """The content of each .gitignore at the time of `mark_unchanged`."""
        self.tracked: frozenset[str] | None = None
        """Files that count although a rule ignores them. By default, those that `mark_unchanged` found."""

    async def run(self, command: str, timeout: float | None = None) -> CommandResult:
        """Run a shell command. Whatever it leaves in the background ends with it."""
        result, _ = await self.run_reporting(command, timeout, fifo="")
        return result

    async def run_reporting(self, command: str, timeout: float | None, fifo: str) -> tuple[CommandResult, bytes]:
        """Run a shell command, and also return what it wrote to a new named pipe at the path `fifo`."""
        limits = self.limits
        seconds = limits.seconds if timeout is None else timeout
        bounds = (seconds, limits.output_bytes, limits.memory_bytes, limits.processes)
        self.current_command = command
        try:
            answer = await self.call("run", command, fifo, *map(str, bounds), seconds=seconds)
        finally:
            self.current_command = ""
        code, limit, output, report, since_signal, _ = answer
        return self._result(code, output, limit, own_signal=math.isfinite(float(since_signal))), report

    async def watch_signals(self) -> None:
        """Start to note the sandbox's own signals, so that they do not count as `killed_from_outside`.

        On a kernel that cannot report signals, this does nothing.
        """
        with suppress(OSError):
            await self.call("watch_signals")

    async def forward(self, socket: str) -> int:
        """Open a loopback port that leads to the Unix socket `socket` during the next `run_agent`, and return it."""
        return int((await self.call("forward", socket))[0])

    async def limit_commands(self, seconds: float, folder: str, note: str) -> None:
        """Limit each command of the next `run_agent`, whose program lies in `folder`. `note` tells the model."""
        await self.call("limit_commands", str(seconds), folder, note)

    async def run_agent(self, command: str, variables: Mapping[str, str], seconds: float) -> CommandResult:
        """Run an agent program, with `variables` added to the task's. Long output loses its middle."""
        bounds = (seconds, _AGENT_OUTPUT_BYTES, self.limits.memory_bytes, self.limits.processes)
        added = map("=".join, variables.items())
        answer = await self.call("run", command, "", *map(str, bounds), *added, seconds=seconds)
        code, limit, output, _, since_signal, stopped_any = answer
        own_signal = float(since_signal) < _OWN_SIGNAL_SECONDS
        return self._result(code, output, limit, own_signal, stopped_any=bool(stopped_any))

    def _result(
        self, code: bytes, output: bytes, limit: bytes, own_signal: bool, stopped_any: bool = False
    ) -> CommandResult:
        explained = limit or own_signal
        # Some programs print what their commands do, and so what bash said of a command that we stopped.
        lost_child = not stopped_any and _KILLED_CHILD.search(output)
        if not explained and (int(code) in _SIGNAL_EXIT_CODES or lost_child):
            self.killed_from_outside = True
        return CommandResult(int(code), output.decode(errors="replace"), limit.decode())

    async def read_text(self, path: str) -> str:
        file = await self.read_file(path)
        if not file.mode:
            raise FileNotFoundError(f"There is no file {path!r} in the sandbox.")
        return file.data.decode(errors="surrogateescape")

    async def write_text(self, path: str, text: str) -> None:
        mode = (await self.read_file(path)).mode
        data = text.encode(errors="surrogateescape")
        await self.apply([FileChange(path, mode if mode & 0o777 else REGULAR, data)])

    async def read_file(self, path: str) -> FileChange:
        """Return a file's mode and content. The mode is 0 if there is no such file."""
        mode, data = await self.call("read", workspace_path(path), str(MAX_CHANGE_BYTES))
        return FileChange(path, int(mode, 8), data)

    async def apply(self, changes: Iterable[FileChange]) -> None:
        """Write and remove files in the repository."""
        # Removals come first, since a file may take the place of a folder.
        ordered = sorted(changes, key=lambda change: bool(change.mode))
        await self.write_anywhere(*(replace(change, path=workspace_path(change.path)) for change in ordered))

    async def create_side_folder(self, files: Mapping[str, bytes]) -> str:
        """Create a temporary folder outside the repository that holds `files`, and return its path."""
        names_and_contents = [part for file in files.items() for part in file]
        (folder,) = await self.call("create_side_folder", *names_and_contents)
        return os.fsdecode(folder)

    async def configure(self, folder: str, variables: Mapping[str, str], in_memory: Sequence[str] = ()) -> None:
        """Set the folder in which commands start, their environment, and the folders whose files count as memory."""
        variables = {**core_variables(self.limits.cores), **variables}
        await self.call("configure", folder, " ".join(in_memory), *map("=".join, variables.items()))
        self.variables = variables

    async def write_anywhere(self, *files: FileChange) -> None:
        """Write or remove files anywhere in the sandbox, also outside the repository."""
        for start in range(0, len(files), MAX_CHANGED_FILES):
            parts: list[str | bytes] = []
            for file in files[start : start + MAX_CHANGED_FILES]:
                parts += [file.path, f"{file.mode:o}", file.data]
            await self.call("write", *parts)

    async def read_pieces(self, path: str) -> AsyncIterator[bytes]:
        """Yield the content of a file of any size, from anywhere in the sandbox."""
        offset = 0
        while piece := (await self.call("piece", path, str(offset), str(_PIECE_BYTES)))[0]:
            offset += len(piece)
            yield piece

    async def mark_unchanged(self) -> list[str]:
        """Take the present files as the baseline for `touched_paths`, and return the path of each .git."""
        git_folders, *rules = await self.call("mark")
        # The rules are kept here, because the agent can change those in the sandbox.
        paths = [workspace_path(os.fsdecode(path)) for path in rules[::2]]
        self.ignore_rules = dict(zip(paths, rules[1::2], strict=True))
        return split_paths(git_folders)

    async def touched_paths(self) -> tuple[list[str], list[str]]:
        """Return the paths that changed since `mark_unchanged`: those that existed then, and the new ones."""
        old, new = await self.call("touched")
        return split_paths(old), split_paths(new)

    async def sizes(self, paths: Sequence[str]) -> dict[str, int]:
        (sizes,) = await self.call("sizes", "\0".join(paths))
        return dict(zip(paths, map(int, sizes.split()), strict=False))

    async def digests(self, paths: Sequence[str]) -> dict[str, bytes]:
        (digests,) = await self.call("digests", "\0".join(paths), seconds=self.limits.seconds)
        return dict(zip(paths, digests.split(), strict=False))

    async def contents(self, paths: Sequence[str]) -> list[FileChange]:
        """Return the mode and content of each path. Raises `OSError` if they are too many or too large."""
        if len(paths) > MAX_CHANGED_FILES:
            raise OSError(f"More than {MAX_CHANGED_FILES} files have changed.")
        parts = await self.call("contents", str(MAX_CHANGE_BYTES), *map(workspace_path, paths))
        triples = zip(paths, parts[0::2], parts[1::2], strict=True)
        return [FileChange(path, int(mode, 8), data) for path, mode, data in triples]

    async def call(self, name: str, *arguments: str | bytes, seconds: float = 0) -> list[bytes]:
        """Call the function `name` of guest/main.py, which may work for `seconds`, and return its answer.

        Raises `OSError` if the guest refuses, and `SandboxError` if it is gone.
        """
        answer = await self.channel.ask([os.fsencode(part) for part in (name, *arguments)], seconds)
        if answer[0] != b"ok":
            reason = answer[-1].decode(errors="replace")
            # The rest is a path, which an agent may have chosen.
            raise_if_exhausted(reason.partition(": ")[0])
            raise OSError(one_line(reason))
        return answer[1:]

    def export_state(self) -> list[bytes]:
        """Serialize what the runtime has set here, for the `Sandbox` that stands for this one on another machine."""
        tracked = None if self.tracked is None else list(self.tracked)
        header = json.dumps([self.variables, tracked, list(self.ignore_rules)])
        return [header.encode(), *self.ignore_rules.values()]

    def import_state(self, state: Sequence[bytes]) -> None:
        self.variables, tracked, paths = json.loads(state[0])
        self.tracked = None if tracked is None else frozenset(tracked)
        self.ignore_rules = dict(zip(map(workspace_path, paths), state[1:], strict=True))


def workspace_path(path: str) -> str:
    """Return `path` in its normal form. Raises `OSError` if it does not stay inside the repository."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if path.startswith("/") or ".." in names or not names or "\0" in path:
        raise OSError(f"{one_line(path)!r} is not a path inside the repository.")
    return "/".join(names)


def split_paths(joined: bytes) -> list[str]:
    """Split the guest's NUL-separated list of paths, and check each with `workspace_path`."""
    return [workspace_path(os.fsdecode(path)) for path in joined.split(b"\0") if path]


@asynccontextmanager
async def start_guest(
    command: Sequence[str], limits: Limits, environment: Mapping[str, str], **options: Any
) -> AsyncIterator[Sandbox]:
    """Run the command that starts a guest, and yield its `Sandbox`. The first call waits for the guest to be up."""
    options |= dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    # asyncio can wait for ever for a process whose start it has cancelled, so a start always runs to its end.
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *command, env={**environment, **tag_variables()}, cwd="/", start_new_session=True, **options
        )
    )
    try:
        try:
            sandbox = Sandbox(GuestPipe(await asyncio.shield(starting)), limits)
        except OSError as error:
            raise SandboxError(f"Cannot start {command[0]}: {error}") from error
        on_open.get()(sandbox)
        yield sandbox
    finally:
        await asyncio.shield(_stop_guest(starting))


async def _stop_guest(starting: asyncio.Future[asyncio.subprocess.Process]) -> None:
    with suppress(OSError):
        process = await starting
        assert process.stdin
        process.stdin.close()
        try:
            async with asyncio.timeout(10):
                await process.wait()
        except TimeoutError:
            process.kill()
