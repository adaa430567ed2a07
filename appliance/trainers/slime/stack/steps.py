"""What the stack's set-up steps share."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from appliance.errors import InfraError
from appliance.utils.locks import locked
from appliance.utils.paths import home
from appliance.utils.progress import Progress

log = logging.getLogger(__name__)

LONG_SECONDS = 6 * 3600


def stack_folder() -> Path:
    return home() / "stack"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def reporter(what: str, progress: Progress) -> Callable[[str], None]:
    """For `run`, which repeats the latest line while a command is quiet. The log gets it once."""
    latest = ""

    def report(line: str) -> None:
        nonlocal latest
        if line != latest:
            log.info("%s: %s", what, line)
        latest = line
        progress(f"{what}: {line}" if line else what)

    progress(what)
    return report


@contextmanager
def making(path: Path) -> Iterator[None]:
    """Keeps other launches away from `path`, and explains a full or closed disk."""
    try:
        with locked(path.with_name(f".{path.name}.lock"), f"another launch to make {path}", LONG_SECONDS):
            yield
    except OSError as error:
        raise InfraError(f"Cannot make {path}: {error}.", "Check its permissions and free space.") from error
