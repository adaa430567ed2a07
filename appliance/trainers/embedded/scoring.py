"""The logprobs of a pack's trained tokens. Logits are computed only there, a slice at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from appliance.trainers.embedded.models import BRANCH_A, BRANCH_B, TRUNK, why_not_exact
from appliance.trainers.embedded.pack_attention import ATTENTION, runs_of
from appliance.trainers.embedded.packing import Pack
from appliance.trainers.embedded.trie import Trie

_LOGITS_AT_ONCE = 1 << 25


def score(model: Any, pack: Pack, temperature: float, shared: bool) -> tuple[Tensor, Tensor]:
    """Each trained token's logprob, and the entropy at its position."""
    nodes, rows = torch.tensor(pack.nodes, device=model.device).unique(return_inverse=True)
    targets = torch.tensor(pack.targets, device=model.device)
    if not shared:
        ids = torch.tensor([pack.trie.tokens], device=model.device)
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=nodes).logits[0]
        return _picked(logits if len(logits) == len(nodes) else logits[nodes], rows, targets, temperature)

    def scored(hidden: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return _picked(head(hidden), rows, targets, temperature)

    head, hidden = model.get_output_embeddings(), _hidden(model, pack.trie)[nodes]
    size = max(1, _LOGITS_AT_ONCE // head.out_features)
    if len(nodes) <= size:
        return scored(hidden, rows, targets)
    logprobs, entropy = (torch.zeros(len(rows), device=model.device) for _ in range(2))
    for start in range(0, len(nodes), size):
        here = (rows >= start) & (rows < start + size)
        part = checkpoint(scored, hidden[start : start + size], rows[here] - start, targets[here], use_reentrant=False)
        logprobs[here], entropy[here] = part
    return logprobs, entropy


def why_packing_is_inexact(model: Any) -> str:
    return why_not_exact(model, lambda: _after_branches(model))


def attend_by_runs(model: Any) -> None:
    """For a model whose packing is exact. It keeps its own attention if the self-test fails with ours."""

    def short_cut() -> Tensor:
        model.set_attn_implementation(ATTENTION)
        return _after_branches(model)

    if model.config._attn_implementation == "sdpa" and why_not_exact(model, short_cut):
        model.set_attn_implementation("sdpa")


def recompute_activations(model: Any, enabled: bool) -> None:
    """transformers does this only in training mode, so the layers alone are put in it."""
    if enabled and model.supports_gradient_checkpointing and not model.is_activation_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.training = enabled


def _after_branches(model: Any) -> Tensor:
    trie = Trie()
    ends = [trie.add(TRUNK + branch)[-1] for branch in (BRANCH_A, BRANCH_B)]
    logits: Tensor = model.get_output_embeddings()(_hidden(model, trie)[ends])
    return logits.log_softmax(-1)


def _hidden(model: Any, trie: Trie) -> Tensor:
    ids, positions = torch.tensor([[trie.tokens], [trie.positions]], device=model.device)
    sight: dict[str, object] = {}
    if not trie.is_chain and model.config._attn_implementation == ATTENTION:
        sight["runs"] = runs_of(trie, model.dtype)
    elif not trie.is_chain:
        visible = torch.from_numpy(trie.visibility(0, len(trie))).to(model.device)
        sight["attention_mask"] = torch.where(visible, 0.0, torch.finfo(model.dtype).min)[None, None]
    output = model.base_model(input_ids=ids, position_ids=positions, use_cache=False, **sight)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def _picked(logits: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs = (logits.float() / temperature).log_softmax(-1)
    entropy = -(logprobs.detach().exp() * logprobs.detach()).nansum(-1)
    return logprobs[rows, targets], entropy[rows]
