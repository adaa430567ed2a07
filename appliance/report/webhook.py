"""The webhook, which tells the user that a run has paused itself or ended. Its address is a secret."""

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
_TRIES = 4
_REQUEST_SECONDS = 10
_CLOSE_SECONDS = 15
_LONGEST_TEXT = 1900
"""Discord takes 2,000 characters."""


def webhook_address() -> str:
    """Return the webhook's address from the environment, or an empty string. Raises if it is no web address."""
    address = os.environ.get(VARIABLE, "").strip()
    if address and not _is_web_address(address):
        raise UserError(f"{VARIABLE} is not a web address.", "Set it to one that starts with https://, or unset it.")
    return address


def _is_web_address(address: str) -> bool:
    try:
        parts = urlsplit(address)
        return parts.scheme in ("http", "https") and bool(parts.hostname)
    except ValueError:
        return False


class Webhook:
    """Posts messages to the user's webhook in the background, if there is one. A failure becomes an alert."""

    def __init__(self, run_name: str, store: Writer) -> None:
        self._address = webhook_address()
        # No child process needs the secret.
        os.environ.pop(VARIABLE, None)
        self._run_name = run_name
        self._store = store
        self._deliveries: set[asyncio.Task[None]] = set()

    def send(self, state: str, rule: str, message: str) -> None:
        """Start to post that the run has reached `state`. `rule` names the health rule that paused it, if one did."""
        if not self._address:
            return
        message = printable(without_credentials(message))[:_LONGEST_TEXT]
        text = f"The run {self._run_name} on {socket.gethostname()} has {state}. {message}".strip()[:_LONGEST_TEXT]
        body = {
            "run": self._run_name,
            "state": state,
            "rule": rule,
            "message": message,
            # Slack reads `text` and Discord `content`. Neither is to find a mention in a task's output.
            "text": html.escape(text, quote=False),
            "content": text,
            "allowed_mentions": {"parse": []},
        }
        delivery = asyncio.create_task(self._deliver(body))
        self._deliveries.add(delivery)
        delivery.add_done_callback(self._deliveries.discard)

    async def close(self) -> None:
        """Wait a short while for the messages that are under way, and give up on the rest."""
        if not self._deliveries:
            return
        _, late = await asyncio.wait(self._deliveries, timeout=_CLOSE_SECONDS)
        for delivery in late:
            delivery.cancel()
            self._alert_failure(f"no answer in {_CLOSE_SECONDS} s")

    async def _deliver(self, body: object) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_REQUEST_SECONDS)) as session:
            try:
                await retry(lambda: self._post(session, body), _TRIES)
            except InfraError as error:
                self._alert_failure(error.cause)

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

    def _alert_failure(self, cause: str) -> None:
        message = f"A message could not be sent to the webhook ({cause}).\nFix: Check {VARIABLE}."
        self._store.alert("webhook", message)
