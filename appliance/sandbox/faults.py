"""Telling a failure of the machine or the network from a fault of the task or the patch."""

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


def refuse_if_exhausted(said: str) -> None:
    """`said` is an error's text or a command's output."""
    if line := _line_with(_EXHAUSTED, said):
        raise InfraError(f"The machine has run out of room: {line}", "Make room on its disk, and try again.")


def refuse_if_unreachable(said: str, what: str) -> None:
    if line := _line_with(_UNREACHABLE, said):
        raise InfraError(f"The {what} could not reach its server: {line}", "Check the network, and try again.")


@contextmanager
def exhaustion_as_infra_error() -> Iterator[None]:
    """Callers take any other `OSError` for the fault of the files that they were given."""
    try:
        yield
    except OSError as error:
        refuse_if_exhausted(str(error))
        raise


def _line_with(sign: re.Pattern[str], text: str) -> str:
    found = sign.search(text)
    return one_line(text[text.rfind("\n", 0, found.start()) + 1 : found.end()], 300) if found else ""
