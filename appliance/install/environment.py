"""Builds a Python environment from the locks in setup/, with this very package in it.

launch.sh runs this before any package is installed, so it imports only the standard library.
"""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import InfraError
from appliance.utils.commands import CommandFailed, run_command
from appliance.utils.files import write_atomically
from appliance.utils.locks import file_lock
from appliance.utils.paths import PACKAGE, home, shipped_path
from appliance.utils.progress import Progress

_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
_INSTALL_SECONDS = 4 * 3600  # CUDA PyTorch is about 3 GB. uv itself gives up on a silent connection.
_UNIT_BYTES = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_FIX = (
    "Check the network and the free disk space, then launch again. "
    "To use a mirror or a folder of wheels, set PIP_INDEX_URL or PIP_FIND_LINKS."
)
_COMMAND = '#!/bin/sh\nexec "$(dirname "$(readlink -f "$0")")/python" -P -m appliance "$@"\n'
# Keeps __pycache__ out of the checkout, whoever starts this Python and with whatever variables. Container images often
# set PYTHONDONTWRITEBYTECODE, under which every start of a trainer would compile PyTorch and transformers anew.
_BYTECODE_ELSEWHERE = (
    'import sys; sys.pycache_prefix = sys.pycache_prefix or sys.prefix + "/caches/bytecode"; '
    "sys.dont_write_bytecode = False\n"
)


def lock_file(layer: str) -> Path:
    return shipped_path("setup") / "locks" / f"{layer}.txt"


@dataclass(frozen=True)
class PythonEnvironment:
    """A virtual environment that is built from some of the locks in setup/locks."""

    folder: Path
    layers: tuple[str, ...]
    """The names of the locks. The name `cpu` stands for the CPU build of the PyTorch that the lock `cuda` pins."""

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    @property
    def ready(self) -> bool:
        # The link to Python dangles once the system's Python has been removed or replaced by another version.
        return (self.folder / "ready").exists() and self.python.exists()

    def ensure(self, uv: Path, progress: Progress) -> None:
        """Build the environment on the running Python, unless it is ready.

        Its scripts hold its path, so it is built in place and marked as ready last.
        """
        if self.ready:
            return
        progress("Preparing a Python environment")
        try:
            with file_lock(self.folder.with_name(f".{self.folder.name}.lock"), "another launch", _INSTALL_SECONDS):
                if not self.ready:
                    self._build(Uv(uv, self.python, progress))
        except CommandFailed as error:
            raise InfraError(error.cause, _FIX) from error
        except OSError as error:
            raise InfraError(
                f"Cannot build {self.folder}: {error}.", "Check its permissions and free space."
            ) from error

    def _build(self, uv: "Uv") -> None:
        (self.folder / "ready").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        uv.create(self.folder)
        uv.install_locked("Installing Python packages", [layer for layer in self.layers if layer != "cpu"])
        if "cpu" in self.layers:
            _install_cpu_torch(uv)
        self._add_appliance()
        write_atomically(self.folder / "ready", f"{PACKAGE}\n")

    def _add_appliance(self) -> None:
        (site_packages,) = self.folder.glob("lib/python*/site-packages")
        # A link, since a path entry would also bring in whatever is installed beside the package.
        (site_packages / "appliance").symlink_to(PACKAGE)
        (site_packages / "_appliance_bytecode.pth").write_text(_BYTECODE_ELSEWHERE)
        command = self.folder / "bin/appliance"
        command.write_text(_COMMAND)
        command.chmod(0o755)


@dataclass(frozen=True)
class Uv:
    """Runs the installer uv for one Python, with pip's settings and with progress."""

    program: Path
    python: Path
    progress: Progress

    def create(self, folder: Path) -> None:
        base = Path(sys.executable).resolve()
        self._run("Preparing a Python environment", [self.program, "venv", "--no-project", "--python", base, folder])

    def install_locked(self, what: str, layers: list[str]) -> None:
        self.install(what, "--require-hashes", *(f"--requirements={lock_file(layer)}" for layer in layers))

    def install(self, what: str, *arguments: str, index: str = "") -> None:
        command: list[str | Path] = ["bash", shipped_path("setup") / "pip_settings.sh", self.program, "pip", "install"]
        command += ["--python", self.python, "--no-deps", "--only-binary", ":all:", *arguments]
        self._run(what, command, {"UV_DEFAULT_INDEX": index} if index else {})

    def _run(self, what: str, command: list[str | Path], variables: dict[str, str] | None = None) -> None:
        env = {"UV_CACHE_DIR": str(home() / "cache/uv"), **os.environ, "UV_NO_CONFIG": "1", **(variables or {})}
        downloads = _DownloadCounter()
        self.progress(what)
        run_command(
            what,
            command,
            seconds=_INSTALL_SECONDS,
            env=env,
            report=lambda line: self.progress(what, *downloads.update(line)),
        )


class _DownloadCounter:
    """Adds up the large downloads that uv announces. Off a terminal, it says only when each starts and ends."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        self._finished: set[str] = set()

    def update(self, line: str) -> tuple[int, int]:
        """Take in a line of uv's output. Returns the bytes that are done, and the total."""
        if started := re.fullmatch(r"Downloading (\S+) \(([\d.]+) ?([KMG])iB\)", line):
            package, size, unit = started.groups()
            self._sizes[package] = int(float(size) * _UNIT_BYTES[unit])
        elif finished := re.fullmatch(r"Downloaded (\S+)", line):
            self._finished.add(finished[1])
        return sum(self._sizes.get(name, 0) for name in self._finished), sum(self._sizes.values())


def _install_cpu_torch(uv: Uv) -> None:
    """Install the CPU build of the pinned PyTorch, or the CUDA build if no source has the other."""
    pin = re.search(r"^torch===(\S+)", lock_file("cuda").read_text(), re.MULTILINE)
    assert pin, "The lock `cuda` pins torch."
    sources = {
        "Installing PyTorch for the CPU from pip's wheel folders and indexes": "",
        "Installing PyTorch for the CPU from PyTorch's index": os.environ.get("APPLIANCE_TORCH_INDEX") or _TORCH_INDEX,
    }
    for what, index in sources.items():
        try:
            uv.install(what, f"torch=={pin[1]}+cpu", index=index)
        except CommandFailed:
            continue
        return
    # PyPI's build also runs on a CPU, but does not import without its CUDA libraries.
    uv.install_locked("No CPU build of PyTorch is within reach. Installing the larger build from PyPI", ["cuda"])
