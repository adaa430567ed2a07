"""Finds or installs a bubblewrap that has copy-on-write overlays."""

import os
import platform
import re
import subprocess
from pathlib import Path

from appliance.errors import InfraError
from appliance.install.conda import MIRROR_VARIABLE, CondaPackage, unpack
from appliance.install.system_packages import install_package
from appliance.utils.files import new_folder
from appliance.utils.locks import file_lock
from appliance.utils.paths import home
from appliance.utils.progress import Progress

OLDEST = (0, 11)  # The first release with --tmp-overlay.
_OLDEST_TEXT = ".".join(map(str, OLDEST))

# This bwrap looks for libcap in ../lib, and needs nothing else but the C library.
_CONDA_PACKAGES = {
    "x86_64": (
        CondaPackage(
            path="linux-64/bubblewrap-0.11.1-h008f793_0.conda",
            size=51_188,
            sha256="63cba44b69dc6c5685d393b9a9354c775519f9dc5cbf3429e1c5a31350479133",
            files={"bin/bwrap": "bin/bwrap"},
        ),
        CondaPackage(
            path="linux-64/libcap-2.77-hd0affe5_1.conda",
            size=124_432,
            sha256="37c41b1024d0c75da76822e3c079aabaf121618a32fe05e53a897b35a88008fc",
            files={"lib/libcap.so.2.77": "lib/libcap.so.2"},
        ),
    )
}


def find_bubblewrap() -> Path | None:
    """The first bwrap that is new enough, on PATH or in our own copy."""
    folders = [Path(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]
    candidates = (folder / "bwrap" for folder in [*folders, _own_copy() / "bin"])
    return next(filter(_is_new_enough, candidates), None)


def ensure_bubblewrap(progress: Progress) -> Path:
    """Return a bwrap that is new enough, and install one first if need be.

    The distribution's package is preferred, since it gets security updates and fits the system's security policy.
    """
    if found := find_bubblewrap():
        return found
    reasons = []
    with file_lock(home() / "tools/bubblewrap.lock", "another launch to install bubblewrap"):
        if found := find_bubblewrap():
            return found
        for source, install in (("System package", _install_system_package), ("conda-forge", _install_own_copy)):
            try:
                install(progress)
            except InfraError as error:
                reasons.append(f"{source}: {error.cause}")
                continue
            if found := find_bubblewrap():
                return found
            reasons.append(f"{source}: it was installed, but its bwrap does not run or is not on PATH.")
    raise InfraError(
        "\n".join([f"The sandbox needs bubblewrap {_OLDEST_TEXT} or newer, and we could not install it.", *reasons]),
        f"Install bubblewrap {_OLDEST_TEXT} or newer from your distribution or from "
        "https://github.com/containers/bubblewrap, and put bwrap on PATH. "
        f"On x86_64, you can instead set {MIRROR_VARIABLE} to a mirror of conda-forge.",
    )


def _install_system_package(progress: Progress) -> None:
    install_package("bubblewrap", OLDEST, progress)


def _install_own_copy(progress: Progress) -> None:
    packages = _CONDA_PACKAGES.get(platform.machine())
    if packages is None:
        raise InfraError(f"We have no pinned build for {platform.machine()}.")
    with new_folder(_own_copy()) as folder:
        for package in packages:
            unpack(package, folder, progress)


def _own_copy() -> Path:
    return home() / "tools/bubblewrap-0.11.1"


def _is_new_enough(program: Path) -> bool:
    if not os.access(program, os.X_OK):
        return False
    try:
        answer = subprocess.run([program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return False
    version = re.match(rb"bubblewrap (\d+)\.(\d+)", answer.stdout)
    return version is not None and (int(version[1]), int(version[2])) >= OLDEST
