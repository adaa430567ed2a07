"""The client of a Chat Completions endpoint. It asks for nothing that some servers lack."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import aiohttp
import orjson
from yarl import URL

from appliance.errors import EngineError, UserError
from appliance.gateway.clients.openai_wire import Answer, answer_of, encode_json, tool_row
from appliance.gateway.messages import BadRequest, Json, Tool
from appliance.utils.files import MIB
from appliance.utils.http import proxy_for, retry_after_seconds
from appliance.utils.retry import TransientError, retry
from appliance.utils.text import one_line, without_credentials

KEY_VARIABLE = "APPLIANCE_ENDPOINT_KEY"
TRIES = 8
_PROBE_TRIES, _PROBE_TOKENS, _PROBE_SECONDS = 3, 16, 300
_LONGEST_PAUSE_SECONDS, _CONNECT_SECONDS, _REPLY_SECONDS = 120, 30, 1800
_MAX_ANSWER = 16 * MIB
_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum (context|model length|allowed length|number of tokens)|max_model_len"
    r"|(prompt|input) is too long|too many (input )?tokens|token count exceeds"
    r"|max_(completion_|new_)?tokens\W.*too large",
    re.IGNORECASE,
)
_FIXES = {
    401: f"Put a valid key into {KEY_VARIABLE}.",
    402: "Check the account's credit.",
    403: f"Check that the key in {KEY_VARIABLE} may use this model.",
    404: "Check --model, and that --endpoint is the API's base, which usually ends in /v1.",
}


class Overflow(Exception):
    """The prompt and the longest reply do not fit into the server's context."""


def base_url(text: str) -> str:
    """The text is never repeated, since it may hold a secret."""
    with suppress(ValueError):
        url = URL(text.strip())
        if url.user or url.password or url.query_string:
            raise UserError("--endpoint holds a password or a query.", f"Remove it. A key goes into {KEY_VARIABLE}.")
        if url.scheme in ("http", "https") and url.host and url.port:
            return str(url.with_fragment(None)).rstrip("/").removesuffix("/chat/completions")
    raise UserError("--endpoint is not an HTTP address.", "Write it as http://127.0.0.1:30000/v1.")


class OpenAIClient:
    def __init__(self, url: str, model: str, key: str) -> None:
        if not re.fullmatch(r"[ -~]*", key):
            raise UserError(f"{KEY_VARIABLE} holds characters that no key has.", "Set it to the key alone.")
        self.refusal: asyncio.Future[UserError] = asyncio.get_running_loop().create_future()
        """Is set once the server has said what no retry will change."""
        self._url, self._model, self._key = url, model, key
        self._limit_name = "max_tokens"
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=_REPLY_SECONDS, connect=_CONNECT_SECONDS),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            proxy=proxy_for(url),
        )

    async def close(self) -> None:
        await self._http.close()

    async def probe(self, tools: Sequence[Tool], temperature: float) -> None:
        """One small request, so that a wrong address, key, model or setting shows before any episode."""
        question = [{"role": "user", "content": "Say OK."}]
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self.complete(question, tools, _PROBE_TOKENS, temperature, tries=_PROBE_TRIES)
        except TimeoutError:
            raise EngineError(f"Waited {_PROBE_SECONDS} s for the first reply of {self._url}.") from None
        except Overflow as error:
            raise UserError(f"The endpoint refuses even a short prompt: {error}", "Give it a longer context.") from None
        except BadRequest as error:
            # Some models that reason refuse to stop before they have answered.
            if "output limit was reached" not in str(error):
                fix = "Check --endpoint, --model and eval.temperature."
                raise UserError(str(error), fix + " The server must allow tool calls." * bool(tools)) from None
        except EngineError:
            if self.refusal.done():
                raise self.refusal.result() from None
            raise

    async def complete(
        self,
        messages: Sequence[Json],
        tools: Sequence[Tool],
        limit: int,
        temperature: float,
        pause: Callable[[float], Awaitable[None]] = asyncio.sleep,
        tries: int = 0,
    ) -> Answer:
        """Raises `Overflow`, `BadRequest` if the server refuses this one request, or else `EngineError`."""
        body: Json = {"model": self._model, "messages": messages, "temperature": temperature}
        body |= {"tools": list(map(tool_row, tools))} if tools else {}

        async def wait(seconds: float, _error: TransientError) -> None:
            await pause(min(seconds, _LONGEST_PAUSE_SECONDS))

        tries = tries or TRIES
        try:
            return await retry(lambda: self._send_with_limit(body, limit), tries, wait)
        except TransientError as error:
            cause = f"The endpoint {self._url} failed {tries} times: {error.cause}"
            raise EngineError(cause, "Check the server. If it is busy, lower train.concurrency.") from None

    async def _send_with_limit(self, body: Json, limit: int) -> Answer:
        """OpenAI's newer models take only the newer name for the limit, and many servers only the older."""
        limit_name = self._limit_name
        try:
            return await self._once(body | {limit_name: limit})
        except BadRequest as error:
            if limit_name != "max_tokens" or "max_completion_tokens" not in str(error):
                raise
        self._limit_name = "max_completion_tokens"
        return await self._once(body | {self._limit_name: limit})

    async def text(self, request: str, limit: int) -> str:
        """The answer to one message, without its reasoning. Empty if the message or the answer does not fit."""
        while limit >= _PROBE_TOKENS:
            try:
                answer = await self.complete([{"role": "user", "content": request}], (), limit, 1.0)
            except Overflow:
                limit //= 2
            else:
                return "" if answer.cut_off else answer.entry.text.rpartition("</think>")[2].strip()
        return ""

    async def _once(self, body: Json) -> Answer:
        address, data = f"{self._url}/chat/completions", bytearray()
        try:
            async with self._http.post(address, data=encode_json(body), allow_redirects=False) as response:
                async for part in response.content.iter_any():
                    data += part
                    if len(data) > _MAX_ANSWER:
                        raise TransientError(f"its answer is over {_MAX_ANSWER // MIB} MiB.")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TransientError(self._harmless(str(error)) or "it did not answer in time.") from None
        if response.status == 200:
            try:
                return answer_of(orjson.loads(data))
            except (ValueError, LookupError, TypeError, AttributeError, BadRequest):
                raise TransientError(f"its answer is no chat completion: {self._said(data)}") from None
        raise self._failure(response.status, data, response.headers.get("Retry-After", ""))

    def _failure(self, status: int, data: bytearray, retry_after: str) -> Exception:
        said = f"HTTP {status}: {self._said(data)}"
        if status == 413 or (status in (400, 422, 500) and _OVERFLOW.search(said)):
            return Overflow(said)
        if status == 429 and b"insufficient_quota" in data:
            status = 402
        if status in (408, 409, 429) or status >= 500:
            return TransientError(said, retry_after=retry_after_seconds(retry_after))
        cause = f"The endpoint {self._url} refuses the request for {self._model!r} with {said}"
        if status in (400, 422):
            return BadRequest(cause)
        refusal = UserError(cause, _FIXES.get(status, _FIXES[404]))
        if not self.refusal.done():
            self.refusal.set_result(refusal)
        return EngineError(refusal.cause, refusal.fix)

    def _said(self, data: bytearray) -> str:
        text = data.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            found = orjson.loads(data)
            text = str((found.get("error") or found)["message"])
        return self._harmless(text)

    def _harmless(self, text: str) -> str:
        """Servers repeat a key that they refuse."""
        return one_line(without_credentials(text.replace(self._key, "<key>") if self._key else text), 600)
