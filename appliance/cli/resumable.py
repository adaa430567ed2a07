"""What the commands share that work in the foreground, and go on where they stopped when they are given again."""

import os
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Annotated, TypeVar

import typer

from appliance.cli.output import progress_lines, say
from appliance.utils.files import raise_open_file_limit

Endpoint = Annotated[
    str | None, typer.Option(metavar="URL", help="An OpenAI-compatible API. Key: APPLIANCE_ENDPOINT_KEY.")
]
EndpointModel = Annotated[str | None, typer.Option(metavar="NAME", help="The model's name at the endpoint.")]

_INTERRUPTED = 130
_T = TypeVar("_T")


def resumably(work: Coroutine[None, None, _T]) -> _T:
    import asyncio
    import signal

    async def until_signalled() -> _T:
        task = asyncio.ensure_future(work)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    raise_open_file_limit()
    with stoppable():
        return asyncio.run(until_signalled())


@contextmanager
def stoppable() -> Iterator[None]:
    """SIGTERM ends the block in good order, as Ctrl-C does."""
    import asyncio
    import signal

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except (KeyboardInterrupt, asyncio.CancelledError):
        say("Stopped. The same command does what is missing.")
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def secret(variable: str) -> str:
    """No child of ours inherits it."""
    return os.environ.pop(variable, "").strip()


def need_extra(extra: str) -> None:
    """Starts this command again in a Python that has the extra, unless this one does."""
    from appliance.install.extras import extra_python

    if str(python := extra_python(extra, progress_lines())) != sys.executable:
        os.execv(python, [str(python), "-P", "-m", "appliance", *sys.argv[1:]])
