"""What the ways of getting the stack have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from appliance.utils.progress import Progress


@dataclass(frozen=True)
class StackCommand:
    """Whoever starts it holds its standard input open. Closing that ends it and all that it started."""

    argv: list[str]
    env: dict[str, str]


@dataclass(frozen=True)
class Requirements:
    cuda: str = ""
    """The version that the driver must support, if we know it."""
    disk: tuple[Path, float] | None = None
    """Where GiB have yet to be written."""
    pull: str = ""
    """An image that has yet to be pulled."""
    host_shared_memory: bool = True


class StackProvider(Protocol):
    title: str
    identity: str
    """What tells this stack from another with the same pins."""
    repair: str

    @property
    def notes(self) -> tuple[str, ...]: ...

    def needs(self) -> Requirements:
        """Raises `UserError` if this way cannot work here."""

    def shares_network(self) -> bool:
        """Whether the stack's ports would be open on this machine's network."""

    def ensure(self, progress: Progress) -> None: ...

    def command(
        self, arguments: Sequence[str], variables: Mapping[str, str], readable: Sequence[Path], writable: Sequence[Path]
    ) -> StackCommand:
        """`arguments` follow `python`."""
