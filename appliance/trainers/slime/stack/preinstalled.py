"""A stack that runs straight on this machine, in a Python that has it already."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from appliance.errors import UserError
from appliance.install.bubblewrap import find_bubblewrap
from appliance.trainers.slime.stack.provider import Requirements, StackCommand
from appliance.trainers.slime.stack.variables import host_variables
from appliance.utils.commands import quick_output
from appliance.utils.progress import Progress

PYTHON_VARIABLE = "APPLIANCE_STACK_PYTHON"
_ISOLATION = "--dev-bind / / --unshare-net --unshare-pid --unshare-uts --hostname localhost --proc /proc"
_UNCONFINED = (
    "Bubblewrap is missing or does not start here, so Ray and SGLang share this machine's network. "
    "They ask for no password, and PyTorch opens ports on all interfaces. That takes a firewall, and "
    "cluster.private_network = true."
)


class Preinstalled:
    def __init__(self, python: Path | None, confined: bool = True) -> None:
        self._confined = confined
        self._python = python
        self.title = f"the GPU stack of {python}" if python else "the GPU stack on this machine"
        self.identity = str(python)
        self.repair = (
            f"Set {PYTHON_VARIABLE} to a Python that has Slime's stack, "
            'or set slime.stack to "docker", "podman", "apptainer" or "environment" to have one installed.'
        )
        self._isolation = isolation() if confined else []

    @property
    def python(self) -> Path:
        return self._python or Path("python3")

    @property
    def notes(self) -> tuple[str, ...]:
        return (_UNCONFINED,) if self._confined and not self._isolation else ()

    def needs(self) -> Requirements:
        if not self._python:
            raise UserError('slime.stack is "present", but no Python on PATH has SGLang.', self.repair)
        if quick_output(self._python, "-c", "", env=host_variables()) is None:
            raise UserError(f"{PYTHON_VARIABLE} is {self._python}, which is not a Python that runs.", self.repair)
        return Requirements()

    def shares_network(self) -> bool:
        return not isolation()

    def ensure(self, progress: Progress) -> None:
        self.needs()
        # The sandbox's set-up may have installed bubblewrap since the plan.
        self._isolation = isolation() if self._confined else []

    def command(
        self, arguments: Sequence[str], variables: Mapping[str, str], readable: Sequence[Path], writable: Sequence[Path]
    ) -> StackCommand:
        return StackCommand([*self._isolation, str(self.python), *arguments], self._host_variables() | dict(variables))

    def _host_variables(self) -> dict[str, str]:
        # Kernels are compiled at run time, with the ninja that lies beside Python.
        return host_variables() | {"PATH": f"{self.python.parent}:{os.environ.get('PATH', os.defpath)}"}


def isolation() -> list[str]:
    """The words that give a command a network and processes of its own, if that works here."""
    if not (bwrap := find_bubblewrap() or shutil.which("bwrap")):
        return []
    words = [str(bwrap), *_ISOLATION.split(), "--die-with-parent", "--"]
    return [] if quick_output(*words, "/bin/sh", "-c", ":") is None else words
