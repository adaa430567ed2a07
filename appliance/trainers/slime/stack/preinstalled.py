"""The provider that runs the stack directly on this machine, in a Python that has it already."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from appliance.errors import UserError
from appliance.install.bubblewrap import find_bubblewrap
from appliance.trainers.slime.stack.provider import StackCommand, StackRequirements
from appliance.trainers.slime.stack.variables import host_variables
from appliance.utils.commands import quick_output
from appliance.utils.progress import Progress

PYTHON_VARIABLE = "APPLIANCE_STACK_PYTHON"
_ISOLATION = "--dev-bind / / --unshare-net --unshare-pid --unshare-uts --hostname localhost --proc /proc"
_NOT_ISOLATED_NOTE = (
    "Bubblewrap is missing or does not start here, so Ray and SGLang share this machine's network. "
    "They ask for no password, and PyTorch opens ports on all interfaces. Keep everyone else out with a firewall, "
    "and then set cluster.private_network = true."
)


class Preinstalled:
    """The stack provider for a Python on this machine. With `isolate`, bubblewrap gives it a network of its own."""

    def __init__(self, python: Path | None, isolate: bool = True) -> None:
        self._isolate = isolate
        self._python = python
        self.title = f"the GPU stack of {python}" if python else "the GPU stack on this machine"
        self.identity = str(python)
        self.fix = (
            f"Set {PYTHON_VARIABLE} to a Python that has Slime's stack, "
            'or set slime.stack to "docker", "podman", "apptainer" or "environment" to have one installed.'
        )
        self._isolation = isolation() if isolate else []

    @property
    def python(self) -> Path:
        return self._python or Path("python3")

    @property
    def notes(self) -> tuple[str, ...]:
        return (_NOT_ISOLATED_NOTE,) if self._isolate and not self._isolation else ()

    def requirements(self) -> StackRequirements:
        if not self._python:
            raise UserError('slime.stack is "present", but no Python on PATH has SGLang.', self.fix)
        if quick_output(self._python, "-c", "", env=host_variables()) is None:
            raise UserError(f"{PYTHON_VARIABLE} is {self._python}, which is not a Python that runs.", self.fix)
        return StackRequirements()

    def shares_network(self) -> bool:
        return not isolation()

    def ensure(self, progress: Progress) -> None:
        self.requirements()
        # The sandbox's set-up may have installed bubblewrap since the plan was made.
        self._isolation = isolation() if self._isolate else []

    def command(
        self, arguments: Sequence[str], variables: Mapping[str, str], readable: Sequence[Path], writable: Sequence[Path]
    ) -> StackCommand:
        return StackCommand([*self._isolation, str(self.python), *arguments], self._host_variables() | dict(variables))

    def _host_variables(self) -> dict[str, str]:
        # Kernels are compiled at run time, with the ninja that lies beside Python.
        return host_variables() | {"PATH": f"{self.python.parent}:{os.environ.get('PATH', os.defpath)}"}


def isolation() -> list[str]:
    """The prefix that gives a command its own network and process namespaces. It is empty if that fails here."""
    bwrap = find_bubblewrap() or shutil.which("bwrap")
    if not bwrap:
        return []
    prefix = [str(bwrap), *_ISOLATION.split(), "--die-with-parent", "--"]
    works = quick_output(*prefix, "/bin/sh", "-c", ":") is not None
    return prefix if works else []
