"""Computes logits only at the positions that have a loss, a slice at a time.

By itself, Slime holds float32 logits for every token of a micro-batch, which take half of a GPU at an agent's context.
Here the output layer only keeps the hidden states of the trained positions, and gives Slime a placeholder. When Slime
asks for logprobs, those states are projected in slices, and each slice is computed again in the backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from appliance.trainers.slime.worker.settings import slice_positions


@dataclass(frozen=True)
class _TrainedStates:
    """What the output layer would have made one micro-batch's logits from."""

    positions: Tensor
    hidden: Tensor
    weight: Tensor
    """This tensor-parallel rank's part of the vocabulary."""


class TrainedLogits:
    """One training rank's replacement for the output layer and for Slime's `calculate_log_probs_and_entropy`.

    Megatron computes a micro-batch's loss straight after its forward pass, also in a pipeline. So the states of one
    micro-batch are all that has to be kept between the two.
    """

    def __init__(self) -> None:
        self._attached: WeakSet[Any] = WeakSet()
        self._loss_mask = torch.empty(0)
        self._states: _TrainedStates | None = None

    def attach(self, model_chunks: Sequence[Any]) -> None:
        """Take over the model's output layer, if this pipeline stage has it. Its parameter stays where it is."""
        for chunk in model_chunks:
            if chunk in self._attached:
                continue
            self._attached.add(chunk)
            chunk.register_forward_pre_hook(self._note_loss_mask, with_kwargs=True)
            for name, layer in chunk.named_modules():
                if name.endswith(".output_layer"):
                    layer.forward = partial(self._keep_trained_states, layer)

    def _note_loss_mask(self, _chunk: Any, _arguments: Any, named_arguments: dict[str, Any]) -> None:
        # Slime has shifted the mask to the predicting positions, and cut it for context parallelism.
        self._loss_mask = named_arguments["loss_mask"][0]

    def _keep_trained_states(self, layer: Any, hidden: Tensor, weight: Tensor | None = None, **_: Any) -> Any:
        """Stand in for the output layer's `forward`. `weight` is the embedding, if that is tied to it."""
        # Slime's rollout manager loads the hooks too, and has no need of Megatron.
        from megatron.core import tensor_parallel

        if layer.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        positions = self._loss_mask.nonzero()[:, 0]
        trained = hidden[positions, 0]
        self._states = _TrainedStates(positions, trained, layer.weight if weight is None else weight)
        # This is 0, but depends on the model. A rank with nothing to train must still join the others' backward pass.
        placeholder = trained[:0].sum().expand(len(hidden), 1, 1)
        return placeholder, None

    def logprobs_and_entropy(
        self,
        temperature: float,
        of_logits: Callable[..., tuple[Tensor, Tensor | None]],
        placeholder: Tensor,
        targets: Tensor,
        group: Any,
        *,
        with_entropy: bool,
        with_entropy_grad: bool,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Return what Slime's function `of_logits` would for the whole micro-batch, but 0 where there is no loss."""
        states = self._states
        assert states, "The model's output layer has not been taken over."
        self._states = None

        def score(hidden: Tensor, slice_targets: Tensor) -> tuple[Tensor, Tensor | None]:
            logits = (hidden @ states.weight.t()).float()
            if temperature != 1:
                logits /= temperature
            return of_logits(logits, slice_targets, group, with_entropy, with_entropy_grad=with_entropy_grad)

        if states.hidden.requires_grad:
            # A reentrant checkpoint has a backward pass of its own, at whose end Megatron adds the weight's gradient
            # to its float32 buffer. Otherwise the slices' gradients would be summed in bfloat16.
            score_slice = partial(checkpoint, score, use_reentrant=True, preserve_rng_state=False)
        else:
            score_slice = partial(score)

        zeros = placeholder[:, 0]
        if not len(states.positions):
            return zeros[:, None], zeros if with_entropy else None
        size = slice_positions(len(states.weight))
        slices = zip(states.hidden.split(size), targets[states.positions].split(size), strict=True)
        logprobs, entropies = zip(*(score_slice(*each) for each in slices), strict=True)

        def spread(parts: Sequence[Tensor]) -> Tensor:
            return zeros.index_put((states.positions,), torch.cat(list(parts)).flatten())

        return spread(logprobs)[:, None], spread(entropies) if with_entropy else None
