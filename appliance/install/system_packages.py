"""Installs a package with the distribution's package manager, where that needs no password."""

import os
import re
import shutil
from dataclasses import dataclass

from appliance.errors import InfraError
from appliance.utils.commands import CommandFailed, run_command
from appliance.utils.progress import Progress

_SECONDS = 600


@dataclass(frozen=True)
class _PackageManager:
    """The commands of one package manager."""

    query: str
    version_pattern: str
    """Finds the offered version in the query's output."""
    install: str
    refresh: str = ""


_VERSION_FIELD = r"^Version ?: (?:\d+:)?(\d+)\.(\d+)"
_MANAGERS = {
    "apt-get": _PackageManager(
        query="apt-cache policy",
        version_pattern=r"^Candidate: (?:\d+:)?(\d+)\.(\d+)",
        install="apt-get install -y -q --no-install-recommends -o DPkg::Lock::Timeout=120",
        refresh="apt-get update -q",
    ),
    "dnf": _PackageManager("dnf -q info", _VERSION_FIELD, "dnf install -y --best"),
    "zypper": _PackageManager("zypper -n info", _VERSION_FIELD, "zypper -n install"),
    # No refresh: on Arch, that is safe only together with an upgrade of the whole system.
    "pacman": _PackageManager("pacman -Si", _VERSION_FIELD, "pacman -S --noconfirm"),
}


def install_package(package: str, oldest: tuple[int, int], progress: Progress) -> None:
    """Install `package` if version `oldest` or a newer one is on offer. Otherwise, raise with the reason."""
    name = next((name for name in _MANAGERS if shutil.which(name)), None)
    if name is None:
        raise InfraError(f"There is no package manager that we know ({', '.join(_MANAGERS)}).")
    manager = _MANAGERS[name]
    sudo = os.geteuid() != 0
    if sudo and not _sudo_works():
        raise InfraError(f"{name} needs root, and sudo is missing or asks for a password.")

    def call(command: str) -> list[str]:
        detail = f"Installing {package}: {command}"
        progress(detail)
        words = ["env", "LC_ALL=C", "DEBIAN_FRONTEND=noninteractive", *command.split()]
        return run_command(f"`{command}`", words, seconds=_SECONDS, sudo=sudo, report=lambda _line: progress(detail))

    refresh_failure = ""
    if manager.refresh:
        try:
            call(manager.refresh)
        except CommandFailed as error:
            # One broken third-party source fails the refresh, though the distribution's own lists are fine.
            refresh_failure = f" {error.cause}"
    answer = "\n".join(call(f"{manager.query} {package}"))
    offered = re.findall(manager.version_pattern, answer, re.MULTILINE)
    newest = max(((int(major), int(minor)) for major, minor in offered), default=None)
    if newest is None or newest < oldest:
        offer = f"only {package} {newest[0]}.{newest[1]}" if newest else f"no {package}"
        raise InfraError(f"{name} offers {offer}.{refresh_failure}")
    call(f"{manager.install} {package}")


def _sudo_works() -> bool:
    if not shutil.which("sudo"):
        return False
    try:
        run_command("sudo", ["true"], seconds=20, sudo=True)
    except CommandFailed:
        return False
    return True
