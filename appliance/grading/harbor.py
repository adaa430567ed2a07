"""Harbor's conventions: a script makes the fix, and another writes the reward into a file."""

import math
from contextlib import suppress
from pathlib import Path

import orjson

from appliance.errors import TaskError
from appliance.records import EXECUTABLE, FileChange, Task
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import Runtime, run_setup_command
from appliance.sandbox.workspace.capture import capture
from appliance.utils.files import read_bytes

_REWARDS_FOLDER = "/logs/verifier"
_FILE_MIB = 64


async def run_solution(runtime: Runtime, task: Task) -> list[FileChange]:
    """Run the task's `solve.sh`, and return the changes that it makes. There are none if it has no such script."""
    assert task.harbor_folder
    if not (task.harbor_folder / "solution/solve.sh").is_file():
        return []
    async with runtime.open(task) as sandbox:
        await _copy_in(sandbox, task.harbor_folder / "solution")
        await run_setup_command(sandbox, "bash /solution/solve.sh", f"solution of {task.id}")
        changes = (await capture(sandbox, lambda: runtime.open(task))).changes
    if not changes:
        raise TaskError(f"The solution of {task.id} changes no file in its workdir, and only those are graded.")
    return changes


async def add_tests(sandbox: Sandbox, task: Task) -> None:
    """Copy the task's tests into the sandbox, and empty the folder of the reward files."""
    assert task.harbor_folder
    await _copy_in(sandbox, task.harbor_folder / "tests")
    await sandbox.write_anywhere(FileChange(_REWARDS_FOLDER))
    await sandbox.run(f"mkdir -p {_REWARDS_FOLDER}")


async def read_rewards(sandbox: Sandbox) -> dict[str, float]:
    """Return the reward in each file that holds one. Harbor prefers the first."""
    rewards = {}
    for name in ("reward.json", "reward.txt"):
        with suppress(OSError, ValueError, TypeError):
            data = (await sandbox.call("piece", f"{_REWARDS_FOLDER}/{name}", "0", "65536"))[0]
            value = orjson.loads(data) if name.endswith(".json") else data
            if isinstance(value, dict):
                value = next(iter(value.values())) if len(value) == 1 else value.get("reward")
            reward = float(value)  # type: ignore[arg-type]
            if math.isfinite(reward):
                rewards[name] = min(max(reward, 0.0), 1.0)
    return rewards


async def _copy_in(sandbox: Sandbox, folder: Path) -> None:
    await sandbox.write_anywhere(FileChange(f"/{folder.name}"))
    for path in sorted(folder.rglob("*")):
        # A link could bring any file of the host into the sandbox.
        if path.is_file() and path.resolve().is_relative_to(folder.parent.resolve()):
            data = read_bytes(path, "task file", _FILE_MIB)
            if path.suffix == ".sh":
                data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
            await sandbox.write_anywhere(FileChange(f"/{path.relative_to(folder.parent)}", EXECUTABLE, data))
