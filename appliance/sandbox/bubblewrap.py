"""The default runtime: Linux namespaces, set up by bubblewrap.

A sandbox sees the system's programs read-only, and a copy-on-write workspace in memory. It has no network, and
none of the host's home, environment or processes. It shares the host's kernel, so it is no defence against a
kernel exploit.
"""

import asyncio
import os
import shutil
import site
import ssl
import sys
import sysconfig
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from appliance.home import PACKAGE, home, shipped
from appliance.records import Task
from appliance.sandbox.base_env import PYTHON, base_environment, network_variables, variables
from appliance.sandbox.client import GUEST, Limits, Sandbox, start_guest
from appliance.sandbox.runtime import Once, install
from appliance.sandbox.workspace import copy_repository

_WORKSPACE, _ENVIRONMENT, _MOVED_PYTHON = "/workspace", Path("/opt/env"), Path("/opt/python")
_SYSTEM = [
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")),
    *(f"/usr/local/{name}" for name in ("bin", "lib", "include")),
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
]
_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf")
_ISOLATION = "--unshare-all --unshare-user --die-with-parent --new-session --as-pid-1 --cap-drop ALL --uid 0 --gid 0"


class BubblewrapRuntime:
    def __init__(self, limits: Limits, scratch: Path, program: Path) -> None:
        self._limits = limits
        self._scratch = scratch
        self._program = program
        self._prepared: Once[tuple[Path, Path]] = Once()
        self._python, self._mounts = _system_mounts()
        (scratch / "passwd").write_text("root:x:0:0:root:/tmp:/bin/sh\n")
        (scratch / "hosts").write_text("127.0.0.1 localhost sandbox\n")

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Sandbox]:
        key = (task.image, task.repo_path, task.base_commit, task.install_command, task.file)
        repo, environment = await self._prepared.get(key, lambda: self._prepare(task))
        mounts = ["--ro-bind", str(environment), str(_ENVIRONMENT), "--overlay-src", str(repo)]
        command = self._command([*mounts, "--tmp-overlay", _WORKSPACE], "sealed")
        async with start_guest(command, self._limits, self._variables()) as sandbox:
            yield sandbox

    async def _prepare(self, task: Task) -> tuple[Path, Path]:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        await asyncio.to_thread(copy_repository, task, folder / "repo")
        base = await asyncio.to_thread(base_environment, self._python)
        if not task.install_command:
            return folder / "repo", base
        await asyncio.to_thread(shutil.copytree, base, folder / "env", symlinks=True)
        mounts = ["--share-net", "--bind", f"{folder}/env", str(_ENVIRONMENT), "--bind", f"{folder}/repo", _WORKSPACE]
        mounts += [word for path in _NETWORK for word in ("--ro-bind-try", path, path)]
        settings = self._variables() | network_variables()
        if certificates := os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
            mounts += ["--ro-bind", certificates, "/etc/certificates.pem"]
            settings |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), "/etc/certificates.pem")
        async with start_guest(self._command(mounts, "installing"), self._limits, settings) as sandbox:
            await install(sandbox, task)
        return folder / "repo", folder / "env"

    def _command(self, mounts: list[str], purpose: str) -> list[str]:
        size = ["--size", str(self._limits.memory_bytes)]
        return [
            *(str(self._program), *_ISOLATION.split(), "--hostname", "sandbox", *self._mounts),
            *("--proc", "/proc", "--dev", "/dev", *size, "--tmpfs", "/dev/shm", *size, "--tmpfs", "/tmp"),
            *("--ro-bind", f"{self._scratch}/passwd", "/etc/passwd"),
            *("--ro-bind", f"{self._scratch}/hosts", "/etc/hosts"),
            *("--ro-bind", str(GUEST), "/opt/guest.py", *mounts),
            *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", _WORKSPACE),
            *(str(self._python), "-I", "-S", "/opt/guest.py", purpose),
        ]

    def _variables(self) -> dict[str, str]:
        settings = variables(_ENVIRONMENT, Path("/tmp"))
        if self._python != PYTHON and sysconfig.get_config_var("Py_ENABLE_SHARED"):
            settings["LD_LIBRARY_PATH"] = str(_MOVED_PYTHON / "lib")
        return settings


def _system_mounts() -> tuple[Path, list[str]]:
    """Where Python lies inside, and the arguments that put it and the system's programs there."""
    shown = {Path(path): Path(path) for path in _SYSTEM if os.path.exists(path) and not os.path.islink(path)}
    python, prefix = PYTHON, Path(os.path.realpath(sys.base_prefix))
    if not any(PYTHON.is_relative_to(path) for path in shown):
        python = _MOVED_PYTHON / "bin" / PYTHON.name
        shown[PYTHON] = python
        shown |= {prefix / name: _MOVED_PYTHON / name for name in ("lib", "lib64", "include")}
    mounts = [word for source, target in shown.items() for word in ("--ro-bind-try", str(source), str(target))]
    mounts += [word for path in _SYSTEM if os.path.islink(path) for word in ("--symlink", os.readlink(path), path)]
    # These hold the starter's fixes, other runs and the user's own packages.
    private = {Path(os.path.realpath(path)) for path in (PACKAGE, shipped("recipes"), home())}
    private |= {Path(os.path.realpath(path)) for path in site.getsitepackages([str(prefix)])}
    for path in sorted(private):
        if path.is_dir() and not any(path != other and path.is_relative_to(other) for other in private):
            for source in filter(path.is_relative_to, shown):
                hidden = str(shown[source] / path.relative_to(source))
                mounts += ["--tmpfs", hidden, "--remount-ro", hidden]
    return python, mounts
