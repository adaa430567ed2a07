"""Backpropagation through a tree of chunks, exactly, with the activations of only a few chunks alive.

The tree is walked depth first. A chunk attends to its ancestors' keys and values as constants, and its backward pass
leaves a gradient on them. Once all its descendants are done, a chunk backpropagates its own loss together with those
gradients. If its activations found no room meanwhile, it computes them again. So memory holds the keys and values of
one path from the root, and a fixed number of activations, however large the tree is.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from appliance.trainers.embedded.worker.attention import MaskedAttention, TreeAttention, attend_with_all_heads
from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.packing import Chunk

KeysAndValues = dict[int, tuple[Tensor, Tensor]]
"""The keys and the values of each layer."""
Forward = Callable[[Chunk, TreeAttention], Tensor | None]
"""Runs the model on a chunk, and returns the loss of the tokens that it predicts, if there is one."""


@dataclass(frozen=True)
class _Ancestor:
    """A chunk above the one that is being computed."""

    states: KeysAndValues
    path: slice | list[int]
    """Those of its states that lead to the descendant."""


@dataclass(eq=False)
class _ChunkPass:
    """One forward pass over a chunk. It is also that pass's attention."""

    chunk: Chunk
    ancestors: Sequence[_Ancestor]
    states: KeysAndValues = field(default_factory=dict)
    loss: Tensor | None = None
    _mask: MaskedAttention | None = None

    def run(self, forward: Forward, with_gradients: bool, keep_activations: bool) -> None:
        """Run the pass. It is traced even without activations, to show which states have trained weights below."""
        cores.rebalance()
        with torch.set_grad_enabled(with_gradients), nullcontext() if keep_activations else _drop_activations():
            self.loss = forward(self.chunk, self)
        self._mask = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self.chunk.children:
            # A layer that is recomputed calls again, and must not replace the states that the descendants have seen.
            self.states.setdefault(layer, (self._continued(key), self._continued(value)))
        keys = torch.cat([*(each.states[layer][0][:, :, each.path] for each in self.ancestors), key], dim=2)
        values = torch.cat([*(each.states[layer][1][:, :, each.path] for each in self.ancestors), value], dim=2)
        if not query.is_cuda:
            return self._masked(query.device).attend(query, keys, values, scale)
        visible = None if self.chunk.trie.is_one_sequence else self._masked(query.device).visible
        return attend_with_all_heads(query, keys, values, visible, scale)

    @cached_property
    def _continued_nodes(self) -> list[int]:
        """The nodes that lead to a child. No descendant sees the others, which may be far more than a context."""
        ends = {child.parent_node for child in self.chunk.children}
        return sorted({node for end in ends for node in self.chunk.trie.path(end)})

    def _continued(self, states: Tensor) -> Tensor:
        nodes = self._continued_nodes
        return states if len(nodes) == len(self.chunk.trie) else states[:, :, nodes]

    def path_to(self, child: Chunk) -> slice | list[int]:
        """The places in its states that lead to `child`, as a slice if they lie in a row."""
        places = [bisect_left(self._continued_nodes, node) for node in self.chunk.trie.path(child.parent_node)]
        is_contiguous = places[-1] - places[0] + 1 == len(places)
        return slice(places[0], places[-1] + 1) if is_contiguous else places

    def _masked(self, device: torch.device) -> MaskedAttention:
        if self._mask is None:
            sees_chunk = torch.from_numpy(self.chunk.trie.visibility()).to(device)
            sees_prefix = sees_chunk.new_ones(len(sees_chunk), self.chunk.start)
            self._mask = MaskedAttention(torch.cat([sees_prefix, sees_chunk], dim=1))
        return self._mask

    def detached_states(self) -> KeysAndValues:
        """Return its keys and values, cut off from the pass that made them."""
        return {layer: (_detach(key), _detach(value)) for layer, (key, value) in self.states.items()}

    def backward(self, detached_states: KeysAndValues) -> None:
        """Backpropagate its own loss, and the gradients that its descendants have left on `detached_states`."""
        outputs = []
        gradients = []
        if self.loss is not None:
            outputs.append(self.loss)
            gradients.append(torch.ones_like(self.loss))
        for layer, key_and_value in detached_states.items():
            for state, detached in zip(self.states[layer], key_and_value, strict=True):
                if detached.grad is not None:
                    outputs.append(state)
                    gradients.append(detached.grad)
        cores.rebalance()
        torch.autograd.backward(outputs, gradients)

    def release(self) -> None:
        """Let go of its graph. A layer that can be recomputed refers back to this pass, in a cycle that gc misses."""
        self.states.clear()
        self.loss = None


@dataclass(frozen=True)
class TreeWalk:
    """Runs `forward` on every chunk of a tree, and with gradients also backpropagates through them."""

    forward: Forward
    with_gradients: bool
    in_lanes: bool

    def run(self, chunks: Sequence[Chunk], kept_nodes: int) -> None:
        """Walk the tree. `kept_nodes` bounds the activations of the chunks that wait for their descendants."""
        self._visit_siblings([(chunk, []) for chunk in chunks], kept_nodes)

    def _visit_siblings(self, siblings: Sequence[tuple[Chunk, list[_Ancestor]]], room: int) -> None:
        if self.in_lanes:
            lane_room = room // max(1, min(cores.lane_count(), len(siblings)))
            cores.map_in_lanes(lambda sibling: self._visit(*sibling, lane_room), siblings)
        else:
            for chunk, ancestors in siblings:
                self._visit(chunk, ancestors, room)

    def _visit(self, chunk: Chunk, ancestors: list[_Ancestor], room: int) -> None:
        """Compute a chunk and all below it. A line of single children is followed in a loop, to spare the stack."""
        waiting: list[tuple[_ChunkPass, KeysAndValues, bool]] = []
        while True:
            keep_activations = self.with_gradients and (not chunk.children or len(chunk.trie) <= room)
            if keep_activations:
                room -= len(chunk.trie)
            chunk_pass = _ChunkPass(chunk, ancestors)
            chunk_pass.run(self.forward, self.with_gradients, keep_activations)
            states = chunk_pass.detached_states() if chunk.children else {}
            waiting.append((chunk_pass, states, keep_activations))
            children = [(each, [*ancestors, _Ancestor(states, chunk_pass.path_to(each))]) for each in chunk.children]
            if len(children) != 1:
                break
            chunk, ancestors = children[0]
        self._visit_siblings(children, room)
        while waiting and self.with_gradients:
            chunk_pass, states, has_activations = waiting.pop()
            if not has_activations:
                chunk_pass.release()
                chunk_pass = _ChunkPass(chunk_pass.chunk, chunk_pass.ancestors)
                chunk_pass.run(self.forward, with_gradients=True, keep_activations=True)
            chunk_pass.backward(states)
            chunk_pass.release()


def _drop_activations() -> AbstractContextManager[None]:
    return saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))


def _detach(state: Tensor) -> Tensor:
    return state.detach().requires_grad_(state.requires_grad)
