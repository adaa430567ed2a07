"""The opt-in runtime for machines where no sandbox can start: a plain process in a copy of the repository.

It isolates nothing. Model-written code can read and change the user's files, and reach the network. Only the clean
environment and the limits on time, memory, output and processes remain.
"""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from appliance.errors import UserError
from appliance.records import Task
from appliance.sandbox.base_env import PYTHON, base_environment, network_variables, variables
from appliance.sandbox.client import GUEST, Limits, Sandbox, start_guest
from appliance.sandbox.runtime import Mount, Runtime, install
from appliance.sandbox.workspace.hide_copies import copies_in, hide
from appliance.sandbox.workspace.repository import copy_repository
from appliance.sandbox.workspace.setup_patch import plant_bug
from appliance.utils.files import remove_tree


class ProcessRuntime(Runtime):
    """Opens each sandbox as a plain process in a temporary copy of the repository."""

    shows_folders = True

    def __init__(self, limits: Limits, scratch: Path) -> None:
        super().__init__(limits, scratch)
        self.name = "process"

    def with_mounts(self, mounts: Sequence[Mount]) -> tuple[Runtime, list[str]]:
        """A plain process sees the host's folders where they are."""
        return self, [str(mount.source) for mount in mounts]

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Sandbox]:
        if task.image:
            raise UserError(
                f"The task {task.id} needs an image, and the runtime `process` runs none.",
                "Set sandbox.runtime to proot.",
            )
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        try:
            settings = await asyncio.to_thread(_prepare, task, folder)
            command = [str(PYTHON), "-I", "-S", "-B", str(GUEST)]
            async with start_guest(command, self.limits, {}) as sandbox:
                await sandbox.configure(str(folder / "repo"), settings)
                if task.install_command:
                    await install(sandbox, task)
                await asyncio.to_thread(_hide_copies, folder)
                if task.setup_patch:
                    await asyncio.to_thread(plant_bug, task, folder / "repo")
                await sandbox.mark_unchanged()
                yield sandbox
        finally:
            await asyncio.to_thread(remove_tree, folder)


def _hide_copies(folder: Path) -> None:
    repo = folder / "repo"
    hide(copies_in(repo, repo) | copies_in(folder / "env", repo), repo, str(repo))


def _prepare(task: Task, folder: Path) -> dict[str, str]:
    copy_repository(task, folder / "repo")
    (folder / "tmp").mkdir()
    if not task.install_command:
        return variables(base_environment(PYTHON), folder / "tmp")
    # An editable install records the repository's path, which differs for each copy.
    shutil.copytree(base_environment(PYTHON), folder / "env", symlinks=True)
    return variables(folder / "env", folder / "tmp") | network_variables()
