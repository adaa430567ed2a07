"""Sandboxes for tasks without an image: the host's own programs, read-only, and a copy of the repository."""

import asyncio
import hashlib
import os
import shutil
import site
import ssl
import sys
import sysconfig
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from appliance.errors import SandboxError
from appliance.records import Task
from appliance.sandbox.base_env import PYTHON, base_environment, network_variables, variables
from appliance.sandbox.client import Sandbox
from appliance.sandbox.faults import exhaustion_as_infra_error
from appliance.sandbox.guest_bundle import GUEST_BUNDLE
from appliance.sandbox.runtime import GATEWAY_MOUNT, PROGRAM_MOUNT, AsyncLRU, Mount, SingleFlight, install
from appliance.sandbox.runtimes.launcher import ContainerSpec, Launcher, RootFs
from appliance.sandbox.scratch import make_private, private_folder
from appliance.sandbox.workspace.hide_copies import copies_in, hide
from appliance.sandbox.workspace.repository import begin_history, copy_repository, repository_state
from appliance.sandbox.workspace.setup_patch import plant_bug
from appliance.utils.files import new_folder, open_to_all, remove_tree
from appliance.utils.locks import locked
from appliance.utils.paths import PACKAGE, home, shipped
from appliance.utils.text import one_line

Start = Callable[[ContainerSpec, dict[str, str]], AbstractAsyncContextManager[Sandbox]]

ENVIRONMENT = "/opt/env"
_WORKSPACE, _ORIGINAL, _MOVED_PYTHON = "/workspace", "/.appliance/repository", Path("/opt/python")
_SYSTEM = [
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")),
    *(f"/usr/local/{name}" for name in ("bin", "lib", "include")),
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
]
_COPIED = 32
"""How many repositories, at one commit each, stay prepared. Each may hold a Python environment too."""
_PLANTED = 64
"""How many tasks with a `setup_patch` stay prepared. Each holds a copy of its repository on disk."""
_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf")
_CERTIFICATES = "/etc/certificates.pem"
_FILES = dict.fromkeys((*_NETWORK, _CERTIFICATES), "") | {
    "/etc/passwd": "root:x:0:0:root:/tmp:/bin/sh\n",
    "/etc/group": "root:x:0:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n",
    # The copy may belong to another user than the one who runs git.
    "/etc/gitconfig": "[safe]\ndirectory = *\n",
}


@dataclass(frozen=True)
class _Prepared:
    repo: Path
    environment: Path
    scratch: Path
    """The folder to remove when it is no longer needed. A kept install lies elsewhere."""


class HostTasks:
    def __init__(self, launcher: Launcher, start: Start, scratch: Path) -> None:
        self._launcher = launcher
        self._start = start
        self._scratch = scratch
        self._root: SingleFlight[RootFs] = SingleFlight()
        self._prepared: AsyncLRU[_Prepared] = AsyncLRU(_COPIED, lambda old: remove_tree(old.scratch))
        self._planted: AsyncLRU[Path] = AsyncLRU(_PLANTED, lambda repo: remove_tree(repo.parent))
        (empty := scratch / "empty").mkdir(exist_ok=True)
        empty.chmod(0o755)
        self._python, self._mounts = _system_mounts(empty)
        self._variables = variables(Path(ENVIRONMENT), Path("/tmp"))
        if self._python != PYTHON and sysconfig.get_config_var("Py_ENABLE_SHARED"):
            self._variables["LD_LIBRARY_PATH"] = str(_MOVED_PYTHON / "lib")

    @asynccontextmanager
    async def open(self, task: Task, shown: Sequence[Mount]) -> AsyncIterator[Sandbox]:
        key = (task.repo_path, task.base_commit, task.install_command, task.file)
        async with AsyncExitStack() as stack:
            prepared = await stack.enter_async_context(self._prepared.using(key, lambda: self._prepare(task)))
            repo, environment = prepared.repo, prepared.environment
            if task.setup_patch:
                planting = partial(asyncio.to_thread, self._plant, task, repo)
                repo = await stack.enter_async_context(self._planted.using((key, task.setup_patch), planting))
            overlays = self._launcher.overlays
            mounts = [*self._mounts, Mount(environment, ENVIRONMENT), *[Mount(repo, _ORIGINAL)] * (not overlays)]
            spec = ContainerSpec(
                await self._root.get(None, self._adopt), [*mounts, *shown], _WORKSPACE, repo if overlays else None
            )
            sandbox = await stack.enter_async_context(self._start(spec, self._variables))
            if not overlays:
                done = await sandbox.run(f"cp -RT --preserve=mode,timestamps {_ORIGINAL} .", timeout=3600)
                if done.exit_code:
                    raise SandboxError(f"Cannot copy the repository in the sandbox: {one_line(done.output)}")
            await sandbox.mark_unchanged()
            yield sandbox

    async def _prepare(self, task: Task) -> _Prepared:
        environment = await asyncio.to_thread(base_environment, self._python)
        kept = await asyncio.to_thread(self._kept_folder, task, environment)
        folder = private_folder(self._scratch)
        if kept and kept.is_dir():
            return _Prepared(kept / "repo", kept / "env", folder)
        repo, own = folder / "repo", folder / "env"
        with _removed_on_failure(folder):
            await asyncio.to_thread(copy_repository, task, repo)
            if not self._launcher.overlays:
                await asyncio.to_thread(open_to_all, repo)
            if task.install_command:
                environment = await asyncio.to_thread(shutil.copytree, environment, own, symlinks=True)
                spec = ContainerSpec(await self._root.get(None, self._adopt), self._mounts, _WORKSPACE)
                await self._install(task, spec, own, repo)
            environment = await asyncio.to_thread(_without_copies, repo, environment, own)
            if not kept:
                return _Prepared(repo, environment, folder)
            await asyncio.to_thread(_keep, folder, kept)
        return _Prepared(kept / "repo", kept / "env", folder)

    def _kept_folder(self, task: Task, environment: Path) -> Path | None:
        if not (task.keep_install and task.install_command):
            return None
        what = (task.repo_path, repository_state(task), task.install_command, environment.name, self._launcher.name)
        return home() / "cache" / f"installed-{hashlib.sha256(repr(what).encode()).hexdigest()[:16]}"

    def _plant(self, task: Task, original: Path) -> Path:
        repo = private_folder(self._scratch) / "repo"
        with _removed_on_failure(repo.parent):
            shutil.copytree(original, repo, symlinks=True, ignore=shutil.ignore_patterns(".git"))
            plant_bug(task, repo)
        if not self._launcher.overlays:
            open_to_all(repo)
        return repo

    async def _install(self, task: Task, spec: ContainerSpec, environment: Path, repo: Path) -> None:
        mounts = [*self._mounts, Mount(environment, ENVIRONMENT, True), Mount(repo, _WORKSPACE, True)]
        mounts += [Mount(Path(path).resolve(), path) for path in _NETWORK if os.path.exists(path)]
        settings = self._variables | network_variables()
        if certificates := os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
            mounts.append(Mount(Path(certificates).resolve(), _CERTIFICATES))
            settings |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), _CERTIFICATES)
        async with self._start(replace(spec, mounts=mounts, network=True), settings) as sandbox:
            await install(sandbox, task)

    async def _adopt(self) -> RootFs:
        return await self._launcher.adopt(await asyncio.to_thread(_skeleton, self._mounts))


@contextmanager
def _removed_on_failure(folder: Path) -> Iterator[None]:
    try:
        with exhaustion_as_infra_error():
            yield
    except Exception:
        remove_tree(folder)
        raise


def _without_copies(repo: Path, environment: Path, own: Path) -> Path:
    """Hide the copies of the repository's code. Returns the environment, which is `own` if it had to change."""
    if copies := copies_in(repo, repo):
        hide(copies, repo, _WORKSPACE)
        remove_tree(repo / ".git")
        begin_history(repo)
    if not copies_in(environment, repo):
        return environment
    if environment != own:
        shutil.copytree(environment, own, symlinks=True)
    hide(copies_in(own, repo), repo, _WORKSPACE)
    return own


def _keep(folder: Path, final: Path) -> None:
    """Sandboxes see it at the same paths wherever it lies. If another process was quicker, its copy stays."""
    with locked(final.with_suffix(".lock"), "another process to keep an installed environment"):
        if not final.is_dir():
            with new_folder(final) as new:
                make_private(new)
                for name in ("repo", "env"):
                    shutil.move(folder / name, new / name)
    remove_tree(folder)


def _skeleton(mounts: list[Mount]) -> Path:
    """A root that holds little but the places to mount things on."""
    links = {path: os.readlink(path) for path in _SYSTEM if os.path.islink(path)}
    folders = [
        "/proc",
        "/dev",
        "/sys",
        "/tmp",
        _WORKSPACE,
        _ORIGINAL,
        ENVIRONMENT,
        GUEST_BUNDLE,
        GATEWAY_MOUNT,
        PROGRAM_MOUNT,
    ]
    folders += [mount.target for mount in mounts if mount.source.is_dir()]
    files = _FILES | {mount.target: "" for mount in mounts if not mount.source.is_dir()}
    final = home() / "cache" / f"root-{hashlib.sha256(repr((links, folders, files)).encode()).hexdigest()[:16]}"
    with locked(final.with_suffix(".lock"), "another process to build the sandbox's root"):
        if not final.is_dir():
            with new_folder(final) as root:
                for path in (*folders, *map(os.path.dirname, [*files, *links])):
                    os.makedirs(f"{root}{path}", exist_ok=True)
                for path, text in files.items():
                    Path(f"{root}{path}").write_text(text)
                open_to_all(root)
                (root / "tmp").chmod(0o1777)
                for path, target in links.items():
                    os.symlink(target, f"{root}{path}")
    return final


def _system_mounts(empty: Path) -> tuple[Path, list[Mount]]:
    """Where Python lies inside, and the mounts that put it and the system's programs there."""
    shown = {Path(path): Path(path) for path in _SYSTEM if os.path.exists(path) and not os.path.islink(path)}
    python, prefix = PYTHON, Path(os.path.realpath(sys.base_prefix))
    if not any(PYTHON.is_relative_to(path) for path in shown):
        python = _MOVED_PYTHON / "bin" / PYTHON.name
        shown[PYTHON] = python
        shown |= {prefix / name: _MOVED_PYTHON / name for name in ("lib", "lib64", "include")}
    mounts = [Mount(source, str(target)) for source, target in shown.items() if source.exists()]
    # These hold the starter's fixes, other runs and the user's own packages.
    private = {Path(os.path.realpath(path)) for path in (PACKAGE, shipped("recipes"), home())}
    private |= {Path(os.path.realpath(path)) for path in site.getsitepackages([str(prefix)])}
    for path in sorted(private):
        if path.is_dir() and not any(path != other and path.is_relative_to(other) for other in private):
            mounts += [
                Mount(empty, str(shown[each] / path.relative_to(each))) for each in shown if path.is_relative_to(each)
            ]
    return python, mounts
