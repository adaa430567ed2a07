"""Tells the user, wherever they are, that a run has paused itself or ended. The address is a secret."""

import asyncio
import html
import os
import socket
from urllib.parse import urlsplit

import aiohttp

from appliance.errors import InfraError, UserError
from appliance.store.writer import Writer
from appliance.utils.http import proxy_for
from appliance.utils.retry import TransientError, retry
from appliance.utils.text import printable, without_credentials

VARIABLE = "APPLIANCE_WEBHOOK"
_TRIES, _SECONDS, _LAST_SECONDS = 4, 10, 15
_LONGEST = 1900  # Discord takes 2,000 characters.


def webhook_address() -> str:
    address = os.environ.get(VARIABLE, "").strip()
    try:
        if not address or ((parts := urlsplit(address)).scheme in ("http", "https") and parts.hostname):
            return address
    except ValueError:
        pass
    raise UserError(f"{VARIABLE} is not a web address.", "Set it to one that starts with https://, or unset it.")


class Webhook:
    def __init__(self, run: str, store: Writer) -> None:
        self._address = webhook_address()
        # No child needs it.
        os.environ.pop(VARIABLE, None)
        self._run = run
        self._store = store
        self._sending: set[asyncio.Task[None]] = set()

    def tell(self, state: str, rule: str, message: str) -> None:
        if self._address:
            message = printable(without_credentials(message))[:_LONGEST]
            text = f"The run {self._run} on {socket.gethostname()} has {state}. {message}".strip()[:_LONGEST]
            # Slack reads `text` and Discord `content`. Neither is to find a mention in a task's output.
            chat = {"text": html.escape(text, quote=False), "content": text, "allowed_mentions": {"parse": []}}
            body = {"run": self._run, "state": state, "rule": rule, "message": message, **chat}
            self._sending.add(work := asyncio.create_task(self._send(body)))
            work.add_done_callback(self._sending.discard)

    async def close(self) -> None:
        if self._sending:
            for late in (await asyncio.wait(self._sending, timeout=_LAST_SECONDS))[1]:
                late.cancel()
                self._failed(f"no answer in {_LAST_SECONDS} s")

    async def _send(self, body: object) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_SECONDS)) as session:
            try:
                await retry(lambda: self._post(session, body), _TRIES)
            except InfraError as error:
                self._failed(error.cause)

    async def _post(self, session: aiohttp.ClientSession, body: object) -> None:
        try:
            proxy = proxy_for(self._address)
            async with session.post(self._address, json=body, proxy=proxy, allow_redirects=False) as answer:
                status = answer.status
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # The error's text would hold the address.
            raise TransientError(type(error).__name__) from None
        if status >= 500 or status == 429:
            raise TransientError(f"status {status}")
        if status >= 300:
            raise InfraError(f"status {status}")

    def _failed(self, cause: str) -> None:
        self._store.alert("webhook", f"The webhook was not told ({cause}).\nFix: Check {VARIABLE}.")
