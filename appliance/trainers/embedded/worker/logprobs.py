"""The logprobs of a pack's trained tokens, and their gradient. Logits are computed only there, a slice at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from appliance.trainers.embedded.worker.attention import TreeAttention
from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.models import (
    BRANCH_A,
    BRANCH_B,
    TRUNK,
    adopt_tree_attention,
    prepare_gpu_kernels,
)
from appliance.trainers.embedded.worker.packing import Chunk, Pack, pack_segments, padding_pack
from appliance.trainers.embedded.worker.ranks import Ranks
from appliance.trainers.embedded.worker.settings import GPU_CHUNK_TOKENS
from appliance.trainers.embedded.worker.tree_backward import TreeWalk
from appliance.trainers.protocol import TrainSample
from appliance.utils.memory import HeapTrimmer

_LOGITS_AT_ONCE = 1 << 25
_CPU_CHUNK_NODES = 256
_CPU_MOST_KEPT_NODES = 1280
_CPU_FEWEST_KEPT_NODES = 512
"""These hold a lean agent's prompt, which all episodes share."""
_SMALL_MODEL_PARAMETERS = 140_000_000

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Returns the summed loss of some of a pack's trained tokens, from their indices in it and their logprobs."""


@dataclass(frozen=True)
class Scores:
    """The logprob of each trained token of a pack, and the entropy of the distribution that it came from."""

    logprobs: Tensor
    entropy: Tensor


class LogprobScorer:
    """Computes a model's logprobs over packs. Make it before the model is changed, and then call `place`."""

    def __init__(
        self,
        model: Any,
        context: int,
        temperature: float = 1.0,
        bfloat16: bool = False,
        ranks: Ranks | None = None,
        whole_segments: bool = False,
    ) -> None:
        self._model = model
        self._context = context
        self._temperature = temperature
        self._bfloat16 = bfloat16
        self._ranks = ranks or Ranks()
        self._run_pass: Callable[[Callable[[], Any]], Any] = lambda run_pass: run_pass()
        self._heap = HeapTrimmer()
        self.chunk_nodes = _CPU_CHUNK_NODES
        """The most tokens in one forward pass."""
        self.kept_nodes = _cpu_kept_nodes(model)
        """The most tokens whose activations are kept besides."""
        self.recomputes_layers = False
        """Whether a pass keeps only each layer's input, and computes the layer again in the backward pass."""
        self.fallback_reason = "the ranks must all make as many passes"
        """Why the model gets each segment whole, and shares no prefix. Empty if it does share."""
        if whole_segments:
            self.fallback_reason = "the plan saves memory that way"
        elif self._ranks.count == 1:
            self.fallback_reason = adopt_tree_attention(model, context, self._self_test_logprobs)

    def place(self, device: str) -> None:
        """Move the model to this rank's device, and shard it among the ranks."""
        self._run_pass = self._ranks.place(self._model, device)
        if device != "cpu":
            prepare_gpu_kernels()
            self.recomputes_layers = True
            # No pass is longer than the episode of full length that the plan estimates and a rehearsal measures.
            self.chunk_nodes = min(self._context, GPU_CHUNK_TOKENS)
            self.kept_nodes = self._context - self.chunk_nodes

    def packs(self, segments: Sequence[TrainSample]) -> list[Pack]:
        """Pack the segments, and return this rank's share."""
        packs = pack_segments(segments, 0 if self.fallback_reason else self.chunk_nodes)
        return [pack or padding_pack() for pack in self._ranks.share(packs, lambda pack: pack.size)]

    def score(self, pack: Pack, loss_function: LossFunction | None = None) -> Scores:
        """Return the pack's scores. With `loss_function`, also add the gradient of that loss to the weights."""
        device = self._model.device
        targets = torch.tensor(pack.targets, device=device)
        scores = Scores(torch.zeros(len(targets), device=device), torch.zeros(len(targets), device=device))
        with_gradients = loss_function is not None

        def forward(chunk: Chunk, attention: TreeAttention | None) -> Tensor | None:
            if device.type == "cpu":
                self._heap.trim_if_due()
            indices = torch.tensor(chunk.target_indices, device=device, dtype=torch.long)
            # Autocast's cache would keep a whole copy of all trained weights, even of sharded ones.
            with torch.autocast(device.type, torch.bfloat16, enabled=self._bfloat16, cache_enabled=False):
                if attention is None:
                    run_pass = partial(self._score_whole_segment, chunk, targets[indices], self._has_plain_head)
                    logprobs, entropy = self._run_pass(run_pass)
                else:
                    hidden = self._hidden_states(chunk, attention)
                    if not chunk.target_indices:
                        return None
                    logprobs, entropy = self._score_hidden_states(hidden, chunk, targets[indices])
            scores.logprobs[indices] = logprobs.detach()
            scores.entropy[indices] = entropy
            return loss_function(indices, logprobs) if loss_function else None

        if self.fallback_reason:
            cores.rebalance()
            with torch.set_grad_enabled(with_gradients):
                loss = forward(pack.chunks[0], None)
            if loss is not None:
                torch.autograd.backward(loss)
        else:
            _set_activation_checkpointing(self._model, with_gradients and self.recomputes_layers)
            TreeWalk(forward, with_gradients, in_lanes=device.type == "cpu").run(pack.chunks, self.kept_nodes)
        return scores

    def unscaled_logprobs(self, tokens: list[int], start: int = 0) -> Tensor:
        """Return the logprob of each token after position `start`, at a temperature of 1. Every rank must call this.

        Only the first rank gets the result.
        """
        mask = [int(position > start) for position in range(len(tokens))]
        (pack,) = self.packs([TrainSample(0, 0, 0.0, tokens=tokens, loss_mask=mask, logprobs=mask)])
        temperature = self._temperature
        self._temperature = 1.0
        try:
            return self.score(pack).logprobs
        finally:
            self._temperature = temperature

    def _hidden_states(self, chunk: Chunk, attention: TreeAttention) -> Tensor:
        ids, depths = torch.tensor([[chunk.trie.tokens], [chunk.trie.positions]], device=self._model.device)
        positions = depths + chunk.start
        output = self._model.base_model(input_ids=ids, position_ids=positions, use_cache=False, tree=attention)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _score_hidden_states(self, hidden: Tensor, chunk: Chunk, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the targets' logprobs and entropies. Many logits are computed in slices, and again in backward."""
        head = self._model.get_output_embeddings()
        nodes, rows = torch.tensor(chunk.predicting_nodes, device=hidden.device).unique(return_inverse=True)

        def score_slice(hidden: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return self._score_logits(head(hidden), rows, targets)

        slice_size = max(1, _LOGITS_AT_ONCE // head.out_features)
        if len(nodes) <= slice_size:
            return score_slice(hidden[nodes], rows, targets)
        logprobs = torch.zeros(len(rows), device=hidden.device)
        entropy = torch.zeros(len(rows), device=hidden.device)
        for start in range(0, len(nodes), slice_size):
            in_slice = (rows >= start) & (rows < start + slice_size)
            states = hidden[nodes[start : start + slice_size]]
            logprobs[in_slice], entropy[in_slice] = checkpoint(
                score_slice, states, rows[in_slice] - start, targets[in_slice], use_reentrant=False
            )
        return logprobs, entropy

    @cached_property
    def _has_plain_head(self) -> bool:
        """Whether the model's logits are just its head's output, unscaled and uncapped, so that we can slice them."""
        model = self._model
        outputs = []

        def compare() -> bool:
            ids = torch.tensor([TRUNK], device=model.device)
            with model.base_model.register_forward_hook(lambda *call: outputs.append(call[-1])):
                logits = model(input_ids=ids, use_cache=False).logits
            return bool(outputs) and model.get_output_embeddings()(outputs[0][0]).float().equal(logits.float())

        # Autocast would keep its copies of the weights for the next pass, although they have no gradient.
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            return bool(self._run_pass(compare))

    def _score_whole_segment(self, chunk: Chunk, targets: Tensor, has_plain_head: bool) -> tuple[Tensor, Tensor]:
        """Return the targets' logprobs and entropies from the model's own forward pass, with no shared prefix."""
        model = self._model
        recomputes = self.recomputes_layers or len(chunk.trie) > self.kept_nodes
        _set_activation_checkpointing(model, torch.is_grad_enabled() and recomputes)
        ids = torch.tensor([chunk.trie.tokens], device=model.device)
        if has_plain_head:
            return self._score_hidden_states(model.base_model(input_ids=ids, use_cache=False)[0][0], chunk, targets)
        nodes, rows = torch.tensor(chunk.predicting_nodes, device=model.device).unique(return_inverse=True)
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=nodes).logits[0]
        if len(logits) != len(nodes):
            logits = logits[nodes]
        return self._score_logits(logits, rows, targets)

    def _score_logits(self, logits: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        scaled = logits.float() if self._temperature == 1 else logits.float() / self._temperature
        logprobs = scaled.log_softmax(-1)
        entropy = -logprobs.detach().exp().mul_(logprobs.detach()).nansum(-1)
        return logprobs[rows, targets], entropy[rows]

    def _self_test_logprobs(self) -> Tensor:
        """Return the logprobs after the self-test's two branches, which lie in one chunk below that of their trunk."""
        mask = [0] * len(TRUNK + BRANCH_A) + [1]
        segments = [
            TrainSample(group=0, episode=0, advantage=0, tokens=[*TRUNK, *branch, 0], loss_mask=mask, logprobs=mask)
            for branch in (BRANCH_A, BRANCH_B)
        ]
        (pack,) = pack_segments(segments, len(BRANCH_A + BRANCH_B))
        last_states: dict[int, Tensor] = {}

        def forward(chunk: Chunk, attention: TreeAttention) -> None:
            states = self._hidden_states(chunk, attention)[chunk.predicting_nodes]
            last_states.update(zip(chunk.target_indices, states, strict=True))

        TreeWalk(forward, with_gradients=False, in_lanes=False).run(pack.chunks, kept_nodes=0)
        logits: Tensor = self._model.get_output_embeddings()(torch.stack([last_states[0], last_states[1]]))
        return logits.log_softmax(-1)


def _cpu_kept_nodes(model: Any) -> int:
    """A token's activations grow with the model, so a larger one keeps fewer tokens and computes more of them twice."""
    nodes: int = _CPU_MOST_KEPT_NODES * _SMALL_MODEL_PARAMETERS // model.num_parameters()
    return max(_CPU_FEWEST_KEPT_NODES, min(_CPU_MOST_KEPT_NODES, nodes))


def _set_activation_checkpointing(model: Any, enabled: bool) -> None:
    """Turn recomputation on or off. transformers does it only in training mode, so the layers alone are put in that."""
    if enabled and model.supports_gradient_checkpointing and not model.is_activation_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
        # Only the reentrant kind needs them, and they would take the backward pass below the lowest adapter.
        model.disable_input_require_grads()
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.training = enabled
