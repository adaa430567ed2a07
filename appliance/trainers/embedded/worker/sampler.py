"""The embedded inference engine, with continuous batching: requests join and leave between one token and the next."""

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
from appliance.trainers.embedded.worker.logit_rules import LogitRules
from appliance.trainers.embedded.worker.models import BRANCH_A, BRANCH_B, TRUNK, adopt_tree_attention, load_model
from appliance.trainers.embedded.worker.plain_cache import PlainCache
from appliance.trainers.embedded.worker.sampling import Lookahead, draw_tokens
from appliance.trainers.embedded.worker.settings import EmbeddedSettings
from appliance.trainers.embedded.worker.tree_cache import TreeCache
from appliance.trainers.embedded.worker.weights import without_bias_in_bfloat16
from appliance.utils.memory import HeapTrimmer

_MAX_RUNNING = 256
_CPU_CACHE_BYTES = 1 << 30


@dataclass(eq=False)
class GenerationRequest:
    """A request for tokens after a prompt. The sampler fills in the fields from `tokens` on."""

    prompt: list[int]
    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop: list[str] = field(default_factory=list)
    stop_ids: set[int] = field(default_factory=set)
    rules: LogitRules | None = None
    seed: int | None = None
    score_after: int | None = None
    """If this is set, nothing is sampled, and `logprobs` gets those of the prompt's tokens after this position."""
    on_token: Callable[[], object] | None = None
    """Is called in the sampler's thread after each token but the last."""
    done: Future[None] = field(default_factory=Future)
    """Cancel it to withdraw the request."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: dict[str, object] = field(default_factory=dict)
    cached_tokens: int = 0
    weight_version: str = ""


class Sampler:
    """Samples from its own copy of the model. `serve` runs in one thread, and any other may call the rest."""

    def __init__(self, settings: EmbeddedSettings) -> None:
        # The self-test needs float32, which only the host has to hold.
        self._model = load_model(settings.model, "cpu", settings.context).requires_grad_(False)
        self.vocabulary_size: int = self._model.get_input_embeddings().num_embeddings
        self.tokenizer = Tokenizer.from_file(str(Path(settings.model) / "tokenizer.json"))
        self.weight_version = "0"
        head = self._model.get_output_embeddings()
        self._head_name = next(name for name, module in self._model.named_modules() if module is head)
        self._has_tied_head = head.weight is self._model.get_input_embeddings().weight
        self.fallback_reason = adopt_tree_attention(self._model, settings.context, self._self_test_logprobs)
        if settings.bfloat16:
            _to_bfloat16(self._model, without_bias=settings.serve_only)
        self._model.to(settings.device)
        self._cache: Any = PlainCache(self._model, settings.device)
        if not self.fallback_reason:
            self._cache = TreeCache(self._model, settings.device, _cache_bytes(settings.device))
            pack_linears(self._model)
        self._generator = torch.Generator(settings.device).manual_seed(settings.seed)
        self._waiting: deque[GenerationRequest] = deque()
        self._running: dict[GenerationRequest, Any] = {}
        """Each running request, with its sequence in the cache."""
        self._updates: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._has_work = threading.Event()
        self._heap = HeapTrimmer()

    def submit(self, request: GenerationRequest) -> None:
        self._waiting.append(request)
        self._has_work.set()

    def load(self, weights: Iterable[tuple[str, Tensor]], step: int) -> Future[None]:
        """Abort what is running or queued, forget every prefix, and take new weights."""

        def update() -> None:
            queued = [self._waiting.popleft() for _ in range(len(self._waiting))]
            for request in [*self._running, *queued]:
                self._finish(request, type="abort", message="The weights were updated.")
            self._cache.clear()
            for name, weight in weights:
                self._set_weight(name, weight)
            self.weight_version = str(step)
            # A resumed run must not repeat the random numbers of its first steps.
            self._generator.manual_seed((self._generator.initial_seed() * 1_000_003 + step) % 2**63)

        return self._run_between_batches(update)

    def free_cache(self) -> Future[None]:
        """Give the cache's memory back, unless a request is using it."""

        def clear_if_idle() -> None:
            if not self._running:
                self._cache.clear()

        return self._run_between_batches(clear_if_idle)

    @torch.no_grad()
    def serve(self, stopping: threading.Event) -> None:
        """Answer requests until `stopping` is set."""
        while not stopping.is_set():
            self._has_work.wait(0.5)
            self._has_work.clear()
            with cores.claim_share("sampler"):
                while (self._updates or self._waiting or self._running) and not stopping.is_set():
                    cores.rebalance()
                    self._apply_updates()
                    self._admit_requests()
                    self._score_prompts()
                    if self._running:
                        self._decode_batch()
                    if self._model.device.type == "cpu":
                        self._heap.trim_if_due()

    def _set_weight(self, name: str, weight: Tensor) -> None:
        module_name, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(module_name)
        if isinstance(module, PackedLinear) and attribute == "weight":
            module.load(weight)
        else:
            getattr(module, attribute).copy_(weight)
        if module is self._model.get_input_embeddings() and self._has_tied_head:
            self._set_weight(f"{self._head_name}.weight", weight)

    def _run_between_batches(self, update: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        self._updates.append((update, done))
        self._has_work.set()
        return done

    def _apply_updates(self) -> None:
        while self._updates:
            update, done = self._updates.popleft()
            update()
            done.set_result(None)

    def _admit_requests(self) -> None:
        """End the requests that were withdrawn, and start waiting ones while the cache has room."""
        withdrawn = [request for request in self._running if request.done.cancelled()]
        for request in withdrawn:
            self._finish(request, type="abort")
        while self._waiting and len(self._running) < _MAX_RUNNING:
            request = self._waiting[0]
            if request.done.cancelled():
                self._finish(self._waiting.popleft(), type="abort")
                continue
            if self._running and not self._cache.has_room(request.prompt):
                break
            sequence = self._cache.begin(request.prompt)
            self._running[self._waiting.popleft()] = sequence
            request.cached_tokens = sequence.cached_tokens

    def _score_prompts(self) -> None:
        """Answer the running requests that want only the logprobs of their prompts."""
        starts = {request: request.score_after for request in self._running if request.score_after is not None}
        if not starts:
            return
        scores = self._cache.prompt_logprobs([self._running[request] for request in starts], list(starts.values()))
        for request, logprobs in zip(starts, scores, strict=True):
            request.logprobs = logprobs
            self._finish(request, type="length", length=0)

    def _decode_batch(self) -> None:
        logits, lookaheads = self._cache.advance(list(self._running.values()))
        by_settings = defaultdict(list)
        for request, lookahead in zip(list(self._running), lookaheads, strict=True):
            if lookahead.rows and (request.rules or request.seed is not None):
                self._draw_alone(request, logits[lookahead.rows[0]])
            elif lookahead.rows:
                by_settings[request.temperature, request.top_p, request.top_k].append((request, lookahead))
        for (temperature, top_p, top_k), batch in by_settings.items():
            rows = [row for _, lookahead in batch for row in lookahead.rows]
            draws = iter(draw_tokens(logits, rows, self._generator, temperature, top_p, top_k))
            for request, lookahead in batch:
                self._accept_draws(request, lookahead, [next(draws) for _ in lookahead.rows])

    def _draw_alone(self, request: GenerationRequest, logits: Tensor) -> None:
        """Draw one token for a request whose logits or random numbers depend on its reply so far."""
        if request.rules:
            logits = request.rules.apply(logits, request.tokens, request.temperature)
        generator = self._generator
        if request.seed is not None:
            generator = torch.Generator(logits.device).manual_seed(hash((request.seed, len(request.tokens))))
        (draw,) = draw_tokens(logits[None], [0], generator, request.temperature, request.top_p, request.top_k)
        self._accept(request, *draw)

    def _accept_draws(self, request: GenerationRequest, lookahead: Lookahead, draws: list[tuple[int, float]]) -> None:
        """Accept the drawn tokens up to the first that differs from its draft, and that one too."""
        for (token, logprob), draft in zip(draws, [*lookahead.drafts, None], strict=True):
            self._accept(request, token, logprob)
            if request.finish_reason or token != draft:
                return

    def _accept(self, request: GenerationRequest, token: int, logprob: float) -> None:
        request.tokens.append(token)
        request.logprobs.append(logprob)
        matched = token if token in request.stop_ids else self._matched_stop_string(request)
        if matched is not None:
            self._finish(request, type="stop", matched=matched)
        elif len(request.tokens) >= request.max_new_tokens:
            self._finish(request, type="length", length=len(request.tokens))
        else:
            self._cache.append(self._running[request], token)
            if request.on_token:
                request.on_token()

    def _matched_stop_string(self, request: GenerationRequest) -> str | None:
        if not request.stop:
            return None
        tail_tokens = max(len(stop.encode()) for stop in request.stop) + 1
        tail = self.tokenizer.decode(request.tokens[-tail_tokens:], skip_special_tokens=False)
        return next((stop for stop in request.stop if stop in tail), None)

    def _finish(self, request: GenerationRequest, **reason: object) -> None:
        if request in self._running:
            self._cache.release(self._running.pop(request))
        request.finish_reason = reason
        request.weight_version = self.weight_version
        if request.done.set_running_or_notify_cancel():
            request.done.set_result(None)

    def _self_test_logprobs(self) -> Tensor:
        """Return the logprobs after the self-test's two branches, each prefilled up to its last token."""
        cache = TreeCache(self._model, self._model.device.type, _CPU_CACHE_BYTES)
        branches = (BRANCH_A, BRANCH_B)
        sequences = [cache.begin(TRUNK + branch[:-1]) for branch in branches]
        for _ in branches:
            cache.advance(sequences)
        for sequence, branch in zip(sequences, branches, strict=True):
            cache.append(sequence, branch[-1])
        logits, lookaheads = cache.advance(sequences)
        assert logits is not None
        return logits[[lookahead.rows[0] for lookahead in lookaheads]].log_softmax(-1)


def _to_bfloat16(model: Any, without_bias: bool) -> None:
    """Cast the weights, but not the buffers, since the rotary frequencies need their digits."""
    for name, weight in model.named_parameters():
        if without_bias:
            ((_, weight.data),) = without_bias_in_bfloat16([(name, weight.data)])
        else:
            weight.data = weight.data.bfloat16()


def _cache_bytes(device: str) -> int:
    if device == "cpu":
        return _CPU_CACHE_BYTES
    _, total_bytes = torch.cuda.mem_get_info(device)
    return total_bytes // 5
