"""The supervisor's side of the trainer wire. There is one order at a time, given again until it is reported done."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from aiohttp import web

from appliance.errors import InfraError
from appliance.trainers.protocol import POLL_SECONDS, Command

_START_SECONDS = 3600


class TrainerFailure(InfraError):
    """The trainer has died, given up, or stopped answering."""


class TrainerKilled(TrainerFailure):
    """A signal from outside ended it."""


@dataclass(frozen=True)
class Hello:
    engine: str
    step: int
    weight_version: str
    notes: list[str]


class TrainerHandle:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._order = Command("wait")
        self._may_update = -1
        self._reports: dict[str, dict[str, Any]] = {}
        self._changed = asyncio.Event()
        self._failure: InfraError | None = None

    async def hello(self) -> Hello:
        return Hello(**await self._report("hello", None, "the trainer to load the model", _START_SECONDS))

    async def train(self, order: Command) -> dict[str, float]:
        self._give(order)
        return dict((await self._report("trained", order.step, f"the trainer to train step {order.step}"))["metrics"])

    async def update(self, step: int) -> str:
        """Let the trainer send its weights to the engine. Returns the engine's label for them."""
        self._may_update = step
        self._wake()
        return str(
            (await self._report("updated", step, f"the weights of step {step} to reach the engine"))["weight_version"]
        )

    async def save(self, step: int, export: bool = False) -> None:
        self._reports.pop("saved", None)
        self._give(Command("save", step, export=export))
        await self._report("saved", step, f"the checkpoint of step {step}")

    @property
    def polling(self) -> bool:
        """Whether the trainer is waiting for an order."""
        step = self._reports.get("trained", {}).get("step")
        updated = self._reports.get("updated", {}).get("step") == step
        return "hello" in self._reports and updated and not self._failure

    @property
    def training(self) -> bool:
        return self._order.kind == "train"

    def stop(self) -> None:
        self._give(Command("stop"))

    def fail(self, error: InfraError) -> None:
        """The first cause wins: a trainer that explains itself then also exits."""
        self._failure = self._failure or error
        self._wake()

    async def failure(self) -> None:
        """Raises once the trainer has failed."""
        await self._until(lambda: self._failure is not None)
        assert self._failure
        raise self._failure

    @asynccontextmanager
    async def serving(self, socket: Path) -> AsyncIterator[None]:
        application = web.Application()
        application.router.add_post("/{route:hello|poll|trained|may_update|updated|saved|failed}", self._answer)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.2)
        await runner.setup()
        try:
            await web.UnixSite(runner, str(socket)).start()
            yield
        finally:
            await runner.cleanup()

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        route, body, answer = request.match_info["route"], await request.json(), {}
        if route == "poll":
            await self._briefly(lambda: self._order.kind != "wait")
            return await _streamed(request, self._order)
        if route == "may_update":
            await self._briefly(lambda: self._may_update == body["step"])
            answer = {"granted": self._may_update == body["step"]}
        elif route == "failed":
            self.fail(TrainerFailure(body["cause"], body["fix"]))
        else:
            if (route, body["step"]) == ({"train": "trained", "save": "saved"}.get(self._order.kind), self._order.step):
                self._order = Command("wait")
            self._reports[route] = body
            self._wake()
        return web.Response(body=orjson.dumps(answer), content_type="application/json")

    async def _report(self, route: str, step: int | None, what: str, seconds: float = 0) -> dict[str, Any]:
        def arrived() -> bool:
            return route in self._reports and step in (None, self._reports[route]["step"])

        try:
            async with asyncio.timeout(seconds or self._seconds):
                await self._until(lambda: arrived() or self._failure is not None)
        except TimeoutError:
            fix = "See `appliance logs --trainer`." + (
                "" if seconds else " If it is only slow, raise train.step_timeout."
            )
            raise TrainerFailure(f"Waited {seconds or self._seconds:g} s for {what}.", fix) from None
        if self._failure and not arrived():
            raise self._failure
        return self._reports[route]

    def _give(self, order: Command) -> None:
        self._order = order
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def _briefly(self, condition: Callable[[], bool]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._until(condition)


async def _streamed(request: web.Request, order: Command) -> web.StreamResponse:
    """A batch of long episodes is hundreds of MiB of JSON. Written at once, it would hold up every episode."""
    response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
    fields = {name: value for name, value in vars(order).items() if name != "segments"}
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE))
        for sample in order.segments:
            await response.write(orjson.dumps(vars(sample), array.tolist, orjson.OPT_APPEND_NEWLINE))
            await asyncio.sleep(0)
    return response
