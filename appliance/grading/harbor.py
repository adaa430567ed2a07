"""Harbor's conventions: a script makes the fix, and another writes the reward into a file."""

import math
from contextlib import suppress
from pathlib import Path

import orjson

from appliance.errors import TaskError
from appliance.records import EXECUTABLE, FileChange, Task
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import Runtime, set_up_with
from appliance.sandbox.workspace.capture import capture
from appliance.utils.files import read_bytes

_REWARDS = "/logs/verifier"
_FILE_MIB = 64


async def solution(runtime: Runtime, task: Task) -> list[FileChange]:
    assert task.harbor_folder
    if not (task.harbor_folder / "solution/solve.sh").is_file():
        return []
    async with runtime.open(task) as sandbox:
        await _copy_in(sandbox, task.harbor_folder / "solution")
        await set_up_with(sandbox, "bash /solution/solve.sh", f"solution of {task.id}")
        changes = (await capture(sandbox, lambda: runtime.open(task))).changes
    if not changes:
        raise TaskError(f"The solution of {task.id} changes no file in its workdir, and only those are graded.")
    return changes


async def add_tests(sandbox: Sandbox, task: Task) -> None:
    assert task.harbor_folder
    await _copy_in(sandbox, task.harbor_folder / "tests")
    await sandbox.write_anywhere(FileChange(_REWARDS))
    await sandbox.run(f"mkdir -p {_REWARDS}")


async def rewards(sandbox: Sandbox) -> dict[str, float]:
    """The reward in each file that holds one. Harbor prefers the first."""
    found = {}
    for name in ("reward.json", "reward.txt"):
        with suppress(OSError, ValueError, TypeError):
            data = (await sandbox.call("piece", f"{_REWARDS}/{name}", "0", "65536"))[0]
            value = orjson.loads(data) if name.endswith(".json") else data
            if isinstance(value, dict):
                value = next(iter(value.values())) if len(value) == 1 else value.get("reward")
            if math.isfinite(reward := float(value)):  # type: ignore[arg-type]
                found[name] = min(max(reward, 0.0), 1.0)
    return found


async def _copy_in(sandbox: Sandbox, folder: Path) -> None:
    await sandbox.write_anywhere(FileChange(f"/{folder.name}"))
    for path in sorted(folder.rglob("*")):
        # A link could bring any file of the host into the sandbox.
        if path.is_file() and path.resolve().is_relative_to(folder.parent.resolve()):
            data = read_bytes(path, "task file", _FILE_MIB)
            if path.suffix == ".sh":
                data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
            await sandbox.write_anywhere(FileChange(f"/{path.relative_to(folder.parent)}", EXECUTABLE, data))
