"""Trying again, with back-off, after failures that may pass."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from appliance.errors import InfraError
from appliance.utils.progress import Progress

T = TypeVar("T")
TRIES = 8
FIRST_PAUSE_SECONDS = 1.0
LONGEST_RETRY_AFTER_SECONDS = 900
RATE_LIMIT_FIX = "Log in with `docker login` or `podman login` for a higher limit, or try again later."
NETWORK_FIX = "Check the network, and HTTPS_PROXY if this machine needs a proxy."


class TransientError(InfraError):
    """A failure that is worth another try. Its cause is a phrase with no full stop."""

    def __init__(self, cause: str, fix: str = NETWORK_FIX, retry_after: float = 0) -> None:
        super().__init__(cause, fix)
        self.retry_after = retry_after


async def retrying(
    attempt: Callable[[], Awaitable[T]],
    what: str,
    progress: Progress,
    tries: int = TRIES,
    reached: Callable[[], int] = lambda: 0,
) -> T:
    """Await `attempt()` until it raises no TransientError, or raise InfraError: "Cannot {what}: ...".

    The count of tries starts again whenever `reached()` is higher than ever, so a download that advances goes on.
    """
    failures, furthest = 0, reached()
    while True:
        try:
            return await attempt()
        except TransientError as error:
            now = reached()
            failures, furthest = 1 if now > furthest else failures + 1, max(now, furthest)
            if error.retry_after > LONGEST_RETRY_AFTER_SECONDS:
                cause = f"{error.cause}, and asks for a wait of {error.retry_after / 60:.0f} minutes"
                raise InfraError(f"Cannot {what}: {cause}.", error.fix) from None
            if failures >= tries:
                raise InfraError(f"Cannot {what}: {error.cause} ({tries} tries).", error.fix) from None
            # The jitter keeps parallel pulls from coming back all at once.
            pause = max(error.retry_after, FIRST_PAUSE_SECONDS * 2 ** (failures - 1) * random.uniform(0.75, 1.25))
            progress(f"Trying again in {pause:.0f} s to {what}: {error.cause}")
        await asyncio.sleep(pause)
