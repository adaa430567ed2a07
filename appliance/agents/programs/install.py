"""Installs an agent program from its pins in setup/agents/, in one folder that works at any path in any image.

No program runs on the host, and none of its install scripts. Node, Python and ripgrep bring their own C library.
"""

import hashlib
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from appliance.errors import InfraError, UserError
from appliance.install import conda, npm
from appliance.install.environment import Uv
from appliance.install.extras import uv_program
from appliance.sandbox.base_env import PYTHON
from appliance.utils.commands import run_command
from appliance.utils.files import new_folder, open_to_all
from appliance.utils.locks import file_lock
from appliance.utils.paths import home, shipped_path
from appliance.utils.progress import Progress

_LAYOUT = b"1"
"""Raise it with any change to what the same pins install."""
_FIX = (
    "Check the network and the free disk space, then launch again. To use mirrors, set "
    f"{npm.MIRROR_VARIABLE}, {conda.MIRROR_VARIABLE} or PIP_INDEX_URL."
)
_PYTHON = "3.12"
_DOWNLOADS = 6
_COMPILE = "import compileall, re, sys; compileall.compile_dir(sys.argv[1], quiet=2, rx=re.compile('/tests?/'))"
_C_LIBRARY = re.compile(r".*/sysroot/lib64/((ld|lib(c|m|dl|rt|util|pthread|resolv|nss_files))[-.][^/]*)")
_WANTED = re.compile(rf"bin/(node|rg|python{_PYTHON})|lib/[^/]*\.so[.\d]*|lib/python{_PYTHON}/(?!config-).*")
_UNWANTED = re.compile(r"lib/lib(\w+san|quadmath|itm)\.")
# Only `path` is added to the task's PATH, so the task keeps its own node and python.
_WRAPPERS = {"node": "start/node", f"python{_PYTHON}": "start/python", "rg": "path/rg"}
_WRAPPER_SCRIPT = """#!/bin/sh
top=${0%%/*/*}
exec "$top/glibc/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$top/glibc:$top/lib" "$top/bin/%s" "$@"
"""


def install_program(name: str, progress: Progress) -> Path:
    """Install a program into the cache unless it is there, and return its folder."""
    if platform.machine() != "x86_64":
        raise UserError(
            f"agent.name = {name!r} is pinned for x86_64, and this machine is {platform.machine()}.",
            "Use `builtin`, or bring the program yourself with `command`.",
        )
    pins = shipped_path("setup") / "agents" / f"{name}.txt"
    wheels = pins.with_name(f"{name}.wheels.txt")
    key = hashlib.sha256(_LAYOUT + b"".join(file.read_bytes() for file in (pins, wheels) if file.exists()))
    final = home() / "cache" / f"agent-{name}-{key.hexdigest()[:12]}"
    try:
        with file_lock(final.with_suffix(".lock"), f"another launch to install {name}"):
            if not final.is_dir():
                with new_folder(final) as folder:
                    _install(pins, wheels, folder, progress)
    except (InfraError, OSError) as error:
        raise InfraError(f"Cannot install {name}: {error}", _FIX) from error
    return final


def _install(pins: Path, wheels: Path, folder: Path, progress: Progress) -> None:
    def unpack(line: str) -> None:
        match line.split():
            case ["conda", path, sha256, size]:
                conda.unpack_tree(conda.CondaPackage(path, int(size), sha256), folder, _target_path, progress)
            case ["npm", path, integrity, place]:
                npm.unpack(path, integrity, folder / place, progress)

    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        list(pool.map(unpack, pins.read_text().splitlines()))
    for program, name in _WRAPPERS.items():
        if (folder / "bin" / program).exists():
            wrapper = folder / name
            wrapper.parent.mkdir(exist_ok=True)
            wrapper.write_text(_WRAPPER_SCRIPT % program)
            wrapper.chmod(0o755)
    if wheels.exists():
        _install_wheels(wheels, folder, progress)
    progress("Writing it to disk")
    open_to_all(folder)


def _target_path(name: str) -> str:
    """Return where a file of a conda package goes in the program's folder, or nothing if it is left out."""
    if found := _C_LIBRARY.fullmatch(name):
        return f"glibc/{found[1]}"
    return name if _WANTED.fullmatch(name) and not _UNWANTED.match(name) else ""


def _install_wheels(wheels: Path, folder: Path, progress: Progress) -> None:
    options = ["--target", f"{folder}/lib/python{_PYTHON}/site-packages", "--link-mode", "copy", "--require-hashes"]
    options += ["--python-version", _PYTHON, "--python-platform", "x86_64-manylinux_2_28"]
    Uv(uv_program(), PYTHON, progress).install("Installing Python packages", *options, f"--requirements={wheels}")
    # The folder is read-only in a sandbox, so every episode would otherwise compile all that it imports.
    what = "Compiling Python packages"
    command = [f"{folder}/start/python", "-I", "-S", "-c", _COMPILE, f"{folder}/lib"]
    run_command(what, command, seconds=1800, env={}, report=lambda _: progress(what))
