"""`Policy`, which says what a confined program may reach."""

from typing import NamedTuple


class Policy(NamedTuple):
    """The host's paths that a confined program may use. Each has no links in it, and includes all that is below it."""

    writable: list[str]
    readable: list[str]
    listable: list[str]
    """Folders whose names it may list, although it may not read all their files."""
    sockets: list[str]
    """Folders whose Unix sockets it may connect to, besides the writable ones."""
    network: bool = False
    """Whether it may use the host's network, as an install does. It then has no named Unix sockets."""
    loader_folder: str = ""
    """A writable folder for proot's loader, which Debian's proot would put in the host's /tmp."""


def is_below(path: str, folders: list[str]) -> bool:
    """Whether `path` is one of `folders`, or lies in one."""
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)
