"""The logprobs of a pack's trained tokens, and their gradient. Logits are computed only there, a slice at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from appliance.trainers.embedded.worker.attention import TreeAttention
from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.models import BRANCH_A, BRANCH_B, TRUNK, adopt_tree_attention
from appliance.trainers.embedded.worker.packing import Chunk, Pack, packs
from appliance.trainers.embedded.worker.tree_backward import TreeWalk
from appliance.trainers.protocol import TrainSample

_LOGITS_AT_ONCE = 1 << 25
_CPU_NODES, _GPU_NODES = (256, 1280), (1024, 1024)
"""The tokens of a chunk, and those whose activations are kept besides."""

LossOf = Callable[[Tensor, Tensor], Tensor]
"""The summed loss of some of a pack's trained tokens, from their places in it and their logprobs."""


@dataclass(frozen=True)
class Scores:
    """For each trained token of a pack."""

    logprobs: Tensor
    entropy: Tensor


class Scorer:
    """Runs a model over packs. Make it while the model is in float32, which its self-test needs."""

    def __init__(self, model: Any, context: int, temperature: float = 1.0, bfloat16: bool = False) -> None:
        self._model = model
        self._temperature = temperature
        self._bfloat16 = bfloat16
        self.chunk_nodes, self.kept_nodes = _CPU_NODES if model.device.type == "cpu" else _GPU_NODES
        self.fallback_reason = adopt_tree_attention(model, context, self._after_branches)
        """Why the model gets each segment whole, and shares no prefix. Empty if it does share."""

    def packs(self, segments: Sequence[TrainSample]) -> list[Pack]:
        return packs(segments, 0 if self.fallback_reason else self.chunk_nodes)

    def score(self, pack: Pack, loss_of: LossOf | None = None) -> Scores:
        """With `loss_of`, this also adds the loss's gradient to the weights."""
        device = self._model.device
        targets = torch.tensor(pack.targets, device=device)
        scores = Scores(*(torch.zeros(len(targets), device=device) for _ in range(2)))

        def forward(chunk: Chunk, attention: TreeAttention | None) -> Tensor | None:
            places = torch.tensor(chunk.places, device=device, dtype=torch.long)
            with torch.autocast(device.type, torch.bfloat16, enabled=self._bfloat16):
                if attention is None:
                    logprobs, entropy = self._plain_pass(chunk, targets[places])
                else:
                    hidden = self._hidden(chunk, attention)
                    if not chunk.places:
                        return None
                    logprobs, entropy = self._through_head(hidden, chunk, targets[places])
            scores.logprobs[places] = logprobs.detach()
            scores.entropy[places] = entropy
            return loss_of(places, logprobs) if loss_of else None

        if self.fallback_reason:
            cores.rebalance()
            with torch.set_grad_enabled(loss_of is not None):
                loss = forward(pack.chunks[0], None)
            if loss is not None:
                torch.autograd.backward(loss)
        else:
            TreeWalk(forward, loss_of is not None, in_lanes=device.type == "cpu").run(pack.chunks, self.kept_nodes)
        return scores

    def _hidden(self, chunk: Chunk, attention: TreeAttention) -> Tensor:
        ids, depths = torch.tensor([[chunk.trie.tokens], [chunk.trie.positions]], device=self._model.device)
        positions = depths + chunk.start
        output = self._model.base_model(input_ids=ids, position_ids=positions, use_cache=False, tree=attention)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _through_head(self, hidden: Tensor, chunk: Chunk, targets: Tensor) -> tuple[Tensor, Tensor]:
        head = self._model.get_output_embeddings()
        nodes, rows = torch.tensor(chunk.nodes, device=hidden.device).unique(return_inverse=True)

        def scored(hidden: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return self._picked(head(hidden), rows, targets)

        size = max(1, _LOGITS_AT_ONCE // head.out_features)
        if len(nodes) <= size:
            return scored(hidden[nodes], rows, targets)
        logprobs, entropy = (torch.zeros(len(rows), device=hidden.device) for _ in range(2))
        for start in range(0, len(nodes), size):
            here = (rows >= start) & (rows < start + size)
            states = hidden[nodes[start : start + size]]
            part = checkpoint(scored, states, rows[here] - start, targets[here], use_reentrant=False)
            logprobs[here], entropy[here] = part
        return logprobs, entropy

    def _plain_pass(self, chunk: Chunk, targets: Tensor) -> tuple[Tensor, Tensor]:
        model = self._model
        _recompute_activations(model, torch.is_grad_enabled() and len(chunk.trie) > self.kept_nodes)
        nodes, rows = torch.tensor(chunk.nodes, device=model.device).unique(return_inverse=True)
        ids = torch.tensor([chunk.trie.tokens], device=model.device)
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=nodes).logits[0]
        return self._picked(logits if len(logits) == len(nodes) else logits[nodes], rows, targets)

    def _picked(self, logits: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        scaled = logits.float() if self._temperature == 1 else logits.float() / self._temperature
        logprobs = scaled.log_softmax(-1)
        entropy = -logprobs.detach().exp().mul_(logprobs.detach()).nansum(-1)
        return logprobs[rows, targets], entropy[rows]

    def _after_branches(self) -> Tensor:
        """The self-test's short cut. Its two branches lie in one chunk, below another that holds their trunk."""
        mask = [0] * len(TRUNK + BRANCH_A) + [1]
        branches = (BRANCH_A, BRANCH_B)
        segments = [TrainSample(0, 0, 0, [*TRUNK, *branch, 0], mask, mask) for branch in branches]
        (pack,) = packs(segments, len(BRANCH_A + BRANCH_B))
        last_states: dict[int, Tensor] = {}

        def forward(chunk: Chunk, attention: TreeAttention) -> None:
            last_states.update(zip(chunk.places, self._hidden(chunk, attention)[chunk.nodes], strict=True))

        TreeWalk(forward, with_gradients=False, in_lanes=False).run(pack.chunks, 0)
        logits: Tensor = self._model.get_output_embeddings()(torch.stack([last_states[0], last_states[1]]))
        return logits.log_softmax(-1)


def _recompute_activations(model: Any, enabled: bool) -> None:
    """transformers does this only in training mode, so the layers alone are put in it."""
    if enabled and model.supports_gradient_checkpointing and not model.is_activation_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.training = enabled
