"""Sandboxes for tasks that live in an image. What is slow to work out is worked out once, in a sandbox of its own."""

import os
import posixpath
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from appliance.errors import TaskError
from appliance.records import REGULAR, FileChange, Task
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import AsyncLRU, Mount, set_up_with
from appliance.sandbox.runtimes.host_tasks import Start
from appliance.sandbox.runtimes.launcher import ContainerSpec, RootFs
from appliance.sandbox.scratch import private_folder
from appliance.sandbox.workspace.hide_copies import Fittings, fittings_of
from appliance.sandbox.workspace.history import OBJECTS, History, record_history, replace_history, run_checked
from appliance.sandbox.workspace.patches import PatchError, changes_of
from appliance.utils.files import remove_tree

_DEFAULTS = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "TMPDIR": "/tmp"}
_KEPT = 256
"""How many tasks stay prepared. Each holds a packed copy of its repository on disk."""


@dataclass(frozen=True)
class _Prepared:
    spec: ContainerSpec
    variables: dict[str, str]
    bug: list[FileChange]
    history: History
    fittings: Fittings
    folder: Path


class ImageTasks:
    def __init__(self, fetch: Callable[[str], Awaitable[RootFs]], start: Start, scratch: Path) -> None:
        self._fetch = fetch
        self._start = start
        self._scratch = scratch
        self._prepared: AsyncLRU[_Prepared] = AsyncLRU(_KEPT, lambda old: remove_tree(old.folder))
        self._fittings: AsyncLRU[Fittings] = AsyncLRU(_KEPT, lambda _: None)

    @asynccontextmanager
    async def open(self, task: Task, shown: Sequence[Mount]) -> AsyncIterator[Sandbox]:
        key = (task.image, task.workdir, task.activate, task.setup_command, task.setup_patch, task.hidden_paths)
        async with self._prepared.using(key, lambda: self._prepare(task)) as ready:
            spec = replace(ready.spec, mounts=[*ready.spec.mounts, *shown])
            async with self._start(spec, ready.variables) as sandbox:
                await _run_set_up(sandbox, task)
                await _plant_and_hide(sandbox, task, ready.bug, ready.fittings)
                await replace_history(sandbox, ready.history)
                await sandbox.mark_unchanged()
                sandbox.tracked = ready.history.tracked
                rules = sandbox.ignore_rules
                rules[".gitignore"] = ready.history.excluded + b"\n" + rules.get(".gitignore", b"")
                yield sandbox

    async def _prepare(self, task: Task) -> _Prepared:
        assert task.image
        root = await self._fetch(task.image)
        workdir = posixpath.normpath("/" + (task.workdir or root.workdir).strip("/"))
        spec = ContainerSpec(root, [], "/testbed" if workdir == "/" else workdir)
        folder, variables = private_folder(self._scratch), _DEFAULTS | dict(root.environment)
        async with self._start(spec, variables) as sandbox:
            try:
                if (await sandbox.run("true")).exit_code:
                    raise TaskError(f"No shell runs in the image {task.image}.", "Use an image with /bin/sh.")
                if task.activate:
                    variables = await _activated(sandbox, task)
                    await sandbox.configure(spec.workdir, variables)
                await _run_set_up(sandbox, task)
                bug = await changes_of(sandbox, task.setup_patch.encode())
                # Many tasks may share an image, and looking through it takes seconds.
                key = (task.image, spec.workdir, task.setup_command)
                async with self._fittings.using(key, lambda: fittings_of(sandbox)) as fittings:
                    await _plant_and_hide(sandbox, task, bug, fittings)
                history = await record_history(sandbox, spec.workdir, folder / "objects", task.id)
            except PatchError as error:
                raise TaskError(f"The bug of {task.id} does not apply to {task.image}: {error}") from error
            except OSError as error:
                raise TaskError(f"Cannot prepare {task.image} for {task.id}: {error}") from error
        (empty := folder / "empty").mkdir()
        empty.chmod(0o755)
        mounts = [Mount(folder / "objects", OBJECTS), *(Mount(empty, path) for path in fittings.covered)]
        return _Prepared(replace(spec, mounts=mounts), variables, bug, history, fittings, folder)


async def _activated(sandbox: Sandbox, task: Task) -> dict[str, str]:
    file = f"{await sandbox.side_folder({})}/variables"
    await set_up_with(sandbox, f"{{\n{task.activate}\n}} && env -0 >{shlex.quote(file)}", f"environment of {task.id}")
    pairs = (os.fsdecode(each).partition("=") for each in (await run_checked(sandbox, file)).split(b"\0") if each)
    return _DEFAULTS | {name: value for name, _, value in pairs if name not in ("_", "PWD", "OLDPWD", "SHLVL")}


async def _run_set_up(sandbox: Sandbox, task: Task) -> None:
    # In an image this file is empty. Runtimes that fill it in themselves do not let it be replaced.
    with suppress(OSError):
        await sandbox.write_anywhere(
            FileChange("/etc/hosts", REGULAR, b"127.0.0.1 localhost sandbox\n::1 ip6-localhost\n")
        )
    if task.setup_command:
        await set_up_with(sandbox, task.setup_command, f"set-up command of {task.id}")


async def _plant_and_hide(sandbox: Sandbox, task: Task, bug: list[FileChange], fittings: Fittings) -> None:
    await sandbox.apply(bug)
    await sandbox.write_anywhere(*map(FileChange, task.hidden_paths), *fittings.links, *fittings.hooks)
