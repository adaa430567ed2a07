"""Continuous batching: requests join and leave between one token and the next."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.cpu.linear import PackedLinear, pack_linears
from appliance.trainers.embedded.worker.models import (
    BRANCH_A,
    BRANCH_B,
    TRUNK,
    adopt_tree_attention,
    load_model,
    to_bfloat16,
)
from appliance.trainers.embedded.worker.plain_cache import PlainCache
from appliance.trainers.embedded.worker.sampling import Ahead, draw
from appliance.trainers.embedded.worker.tree_cache import TreeCache
from appliance.trainers.settings import EmbeddedSettings

_MAX_RUNNING = 256
_CPU_CACHE_BYTES = 1 << 30


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop: list[str] = field(default_factory=list)
    stop_ids: set[int] = field(default_factory=set)
    done: Future[None] = field(default_factory=Future)
    """Cancel it to withdraw the request."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: dict[str, object] = field(default_factory=dict)
    reused: int = 0
    label: str = ""


class Sampler:
    def __init__(self, settings: EmbeddedSettings) -> None:
        self._model = load_model(settings.model, settings.device).requires_grad_(False)
        self.vocabulary: int = self._model.get_input_embeddings().num_embeddings
        self.tokenizer = Tokenizer.from_file(str(Path(settings.model) / "tokenizer.json"))
        self.label = "0"
        self.fallback_reason = adopt_tree_attention(self._model, settings.context, self._after_branches)
        if settings.bfloat16:
            to_bfloat16(self._model)
        self._cache: Any = PlainCache(self._model, settings.device)
        if not self.fallback_reason:
            budget = _CPU_CACHE_BYTES if settings.device == "cpu" else torch.cuda.mem_get_info()[1] // 5
            self._cache = TreeCache(self._model, settings.device, budget)
            pack_linears(self._model)
        self._random = torch.Generator(settings.device).manual_seed(settings.seed)
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, Any] = {}
        self._updates: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._work = threading.Event()

    def submit(self, request: Request) -> None:
        self._waiting.append(request)
        self._work.set()

    def load(self, weights: Iterable[tuple[str, Tensor]], step: int) -> Future[None]:
        """Abort what is running or queued, forget every prefix, and take new weights."""

        def update() -> None:
            queued = [self._waiting.popleft() for _ in range(len(self._waiting))]
            for request in [*self._running, *queued]:
                self._finish(request, type="abort", message="The weights were updated.")
            self._cache.clear()
            for name, tensor in weights:
                owner, _, attribute = name.rpartition(".")
                module = self._model.get_submodule(owner)
                if isinstance(module, PackedLinear) and attribute == "weight":
                    module.load(tensor)
                else:
                    getattr(module, attribute).copy_(tensor)
            self.label = str(step)
            # A resumed run must not repeat the random numbers of its first steps.
            self._random.manual_seed((self._random.initial_seed() * 1_000_003 + step) % 2**63)

        return self._between_ticks(update)

    def free_cache(self) -> Future[None]:
        """Give the cache's memory back, unless a request is using it."""
        return self._between_ticks(lambda: None if self._running else self._cache.clear())

    def _between_ticks(self, update: Callable[[], None]) -> Future[None]:
        self._updates.append((update, done := Future[None]()))
        self._work.set()
        return done

    @torch.no_grad()
    def serve(self, stopping: threading.Event) -> None:
        """The body of the sampler's thread."""
        while not stopping.is_set():
            self._work.wait(0.5)
            self._work.clear()
            with cores.working("sampler"):
                while (self._updates or self._waiting or self._running) and not stopping.is_set():
                    cores.rebalance()
                    self._tick()

    def _tick(self) -> None:
        while self._updates:
            update, done = self._updates.popleft()
            update()
            done.set_result(None)
        for request in [each for each in self._running if each.done.cancelled()]:
            self._finish(request, type="abort")
        while self._waiting and len(self._running) < _MAX_RUNNING:
            request = self._waiting[0]
            if request.done.cancelled():
                self._finish(self._waiting.popleft(), type="abort")
                continue
            if self._running and not self._cache.has_room(request.prompt):
                break
            self._running[self._waiting.popleft()] = cursor = self._cache.begin(request.prompt)
            request.reused = cursor.reused
        if not self._running:
            return
        logits, aheads = self._cache.advance(list(self._running.values()))
        alike = defaultdict(list)
        for request, ahead in zip(self._running, aheads, strict=True):
            if ahead.rows:
                alike[request.temperature, request.top_p, request.top_k].append((request, ahead))
        for shape, askers in alike.items():
            drawn = iter(draw(logits, [row for _, ahead in askers for row in ahead.rows], self._random, *shape))
            for request, ahead in askers:
                self._accept_while_guessed(request, ahead, [next(drawn) for _ in ahead.rows])

    def _accept_while_guessed(self, request: Request, ahead: Ahead, drawn: list[tuple[int, float]]) -> None:
        for (token, logprob), guess in zip(drawn, [*ahead.guesses, None], strict=True):
            self._accept(request, token, logprob)
            if request.finish or token != guess:
                return

    def _accept(self, request: Request, token: int, logprob: float) -> None:
        request.tokens.append(token)
        request.logprobs.append(logprob)
        reach = max((len(each.encode()) for each in request.stop), default=0) + 1
        tail = self.tokenizer.decode(request.tokens[-reach:], skip_special_tokens=False) if request.stop else ""
        matched = token if token in request.stop_ids else next((each for each in request.stop if each in tail), None)
        if matched is not None:
            self._finish(request, type="stop", matched=matched)
        elif len(request.tokens) >= request.max_new_tokens:
            self._finish(request, type="length", length=len(request.tokens))
        else:
            self._cache.append(self._running[request], token)

    def _finish(self, request: Request, **reason: object) -> None:
        if request in self._running:
            self._cache.release(self._running.pop(request))
        request.finish, request.label = reason, self.label
        if request.done.set_running_or_notify_cancel():
            request.done.set_result(None)

    def _after_branches(self) -> Tensor:
        """The self-test's short cut: two sequences with a common start, and then one more token for each."""
        cache = TreeCache(self._model, self._model.device.type, _CPU_CACHE_BYTES)
        branches = (BRANCH_A, BRANCH_B)
        cursors = [cache.begin(TRUNK + branch[:-1]) for branch in branches]
        for _ in branches:
            cache.advance(cursors)
        for cursor, branch in zip(cursors, branches, strict=True):
            cache.append(cursor, branch[-1])
        logits, aheads = cache.advance(cursors)
        assert logits is not None
        return logits[[ahead.rows[0] for ahead in aheads]].log_softmax(-1)
