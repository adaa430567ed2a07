"""The client of the engine wire: SGLang's `/generate`, which the embedded trainer serves too."""

import asyncio
import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson

from appliance.errors import EngineError
from appliance.utils.text import one_line

_SECONDS = 3600
_PIECE = 2048
"""Python would ask the system for fresh memory to hold a whole prompt's numbers at once."""


@dataclass(frozen=True)
class Sampling:
    temperature: float
    stop: Sequence[str]
    stop_ids: Sequence[int]


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    logprobs: list[float]
    version: int
    finish: str
    """`stop`, `length` or `abort`."""


class PromptWriter:
    """Writes one episode's prompts as JSON. Each tends to go on from the last, whose text is then used again."""

    def __init__(self) -> None:
        self._tokens = array("i")
        self._pieces: list[bytes] = []

    def written(self, prompt: Sequence[int]) -> orjson.Fragment:
        tokens = array("i", prompt)
        if tokens[: len(self._tokens)] != self._tokens:
            self._tokens, self._pieces = array("i"), []
        for start in range(len(self._tokens), len(tokens), _PIECE):
            self._pieces.append(orjson.dumps(tokens[start : start + _PIECE].tolist())[1:-1])
        self._tokens = tokens
        return orjson.Fragment(b"[%s]" % b",".join(self._pieces))


class SGLangClient:
    """`address` is `unix:PATH` or an HTTP URL. Proxy variables are ignored: the engine is ours, and nearby."""

    def __init__(self, address: str) -> None:
        socket = address.removeprefix("unix:") if address.startswith("unix:") else None
        # One connection a request. SGLang closes an idle one after 5 s, and a request that crosses the close is lost.
        options: dict[str, Any] = {"limit": 0, "force_close": True}
        connector = aiohttp.UnixConnector(socket, **options) if socket else aiohttp.TCPConnector(**options)
        timeout = aiohttp.ClientTimeout(total=None)
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, trust_env=False)
        self._url = f"{'http://engine' if socket else address.rstrip('/')}/generate"
        self._open = asyncio.Event()
        self._open.set()
        self._steps: dict[str, int] = {}
        self.version = 0
        self.requests = 0
        """Those that the engine has, or that wait for a weight update to end."""

    def now_serving(self, step: int, label: str) -> None:
        """The weights that the engine calls `label` have been trained for `step` steps."""
        self.version = self._steps[label] = step

    @property
    def held(self) -> bool:
        return not self._open.is_set()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep new requests back, so that the engine can fall idle for a weight update."""
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()

    async def generate(
        self,
        tokens: Sequence[int],
        limit: int,
        sampling: Sampling,
        routing_key: str,
        writer: PromptWriter | None = None,
    ) -> Generation:
        parameters = {
            "max_new_tokens": limit,
            "temperature": sampling.temperature,
            "top_p": 1.0,
            "top_k": -1,
            "stop": list(sampling.stop),
            "stop_token_ids": list(sampling.stop_ids),
            "skip_special_tokens": False,
            "no_stop_trim": True,
        }
        options = {"sampling_params": parameters, "return_logprob": True}
        body = orjson.dumps({"input_ids": (writer or PromptWriter()).written(tokens), **options})
        headers = {"Content-Type": "application/json", "X-SMG-Routing-Key": routing_key}
        waiting_for = "a weight update to end"
        self.requests += 1
        try:
            async with asyncio.timeout(_SECONDS):
                while not self._open.is_set():
                    await self._open.wait()
                waiting_for, version = "the engine's reply", self.version
                async with self._session.post(self._url, data=body, headers=headers) as response:
                    status, answer = response.status, await response.read()
        except aiohttp.ClientError as error:
            raise EngineError(f"The engine is unreachable: {error}") from error
        except TimeoutError as error:
            raise EngineError(f"Waited {_SECONDS} s for {waiting_for}.") from error
        finally:
            self.requests -= 1
        if status != 200:
            raise EngineError(f"The engine answered {status}: {one_line(answer.decode(errors='replace'))}")
        return self._parsed(answer, sampling, version)

    def _parsed(self, answer: bytes, sampling: Sampling, version_when_sent: int) -> Generation:
        try:
            body = orjson.loads(answer)
            meta = body["meta_info"]
            rows = meta.get("output_token_logprobs") or []
            if len(rows) != meta["completion_tokens"]:
                raise ValueError("its tokens and logprobs differ in number")
            # SGLang writes NaN as null, and puts an end token in the place of one that it drew from NaN.
            logprobs = [math.nan if row[0] is None else float(row[0]) for row in rows]
            if not all(map(math.isfinite, logprobs)) or meta["finish_reason"].get("matched") == "NaN happened":
                raise ValueError("its logprobs are not finite")
            tokens, finish = [int(row[1]) for row in rows], meta["finish_reason"]["type"]
            if finish not in ("stop", "length", "abort"):
                raise ValueError(f"it ended with {finish!r}")
            # SGLang says `length` or `abort` even if the last token ended the reply, which must not be continued.
            text = body.get("text") or ""
            if tokens and (tokens[-1] in sampling.stop_ids or any(each in text for each in sampling.stop)):
                finish = "stop"
            # A request that spans an update may carry the newer label, so the older of the two counts.
            version = min(self._steps.get(meta.get("weight_version"), self.version), version_when_sent)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise EngineError(f"The engine's answer is unusable: {error!r}") from error
        return Generation(tokens, logprobs, version, finish)

    async def close(self) -> None:
        await self._session.close()
