"""Tells a failure of the machine or the network from a fault of the task or the patch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from appliance.errors import InfraError
from appliance.utils.text import one_line

_EXHAUSTED = re.compile("No space left on device|Disk quota exceeded|Too many open files in system")
_UNREACHABLE = re.compile(
    "Temporary failure in name resolution|Name or service not known|Could not resolve host|Network is unreachable"
    "|Connection (refused|reset|timed out|broken)|Read timed out|(Proxy|NewConnection|ConnectTimeout)Error"
    r"|too many (429|5\d\d) error|(HTTP|returned) error:? (429|5\d\d)|(429 Client|5\d\d Server) Error"
)


def raise_if_exhausted(text: str) -> None:
    """Raise `InfraError` if an error's text or a command's output says that disk or file handles ran out."""
    if line := _line_with(_EXHAUSTED, text):
        raise InfraError(f"The machine has run out of room: {line}", "Make room on its disk, and try again.")


def raise_if_unreachable(text: str, what: str) -> None:
    """Raise `InfraError` if the output of the command that `what` names shows a network failure."""
    if line := _line_with(_UNREACHABLE, text):
        raise InfraError(f"The {what} could not reach its server: {line}", "Check the network, and try again.")


@contextmanager
def exhaustion_as_infra_error() -> Iterator[None]:
    """Turn a full disk's `OSError` into `InfraError`, since callers blame any `OSError` on the task's files."""
    try:
        yield
    except OSError as error:
        raise_if_exhausted(str(error))
        raise


def _line_with(pattern: re.Pattern[str], text: str) -> str:
    """Return the line of the first match, up to the match's end, or an empty string."""
    match = pattern.search(text)
    if not match:
        return ""
    line_start = text.rfind("\n", 0, match.start()) + 1
    return one_line(text[line_start : match.end()], 300)
