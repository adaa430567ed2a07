"""Backpropagation through a tree of chunks, exactly, with the activations of only a few chunks alive.

The tree is walked depth first. A chunk attends to its ancestors' keys and values as constants, and its backward pass
leaves a gradient on them. Once all its descendants are done, a chunk backpropagates its own loss together with those
gradients. If its activations found no room meanwhile, it computes them again. So memory holds the keys and values of
one path from the root, and a fixed number of activations, however large the tree is.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from appliance.trainers.embedded.worker.attention import Mask, TreeAttention
from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.packing import Chunk

KeysAndValues = dict[int, tuple[Tensor, Tensor]]
"""By layer."""
Forward = Callable[[Chunk, TreeAttention], Tensor | None]
"""Runs the model on a chunk, and returns the loss of the tokens that it predicts, if there is one."""


@dataclass(frozen=True)
class _Ancestor:
    states: KeysAndValues
    path: slice | list[int]
    """Those of its nodes that lead to the descendant."""


@dataclass(eq=False)
class _Pass:
    """One forward pass over a chunk. It is also that pass's attention."""

    chunk: Chunk
    ancestors: Sequence[_Ancestor]
    states: KeysAndValues = field(default_factory=dict)
    loss: Tensor | None = None
    _mask: Mask | None = None

    def run(self, forward: Forward, with_gradients: bool, keeps: bool) -> "_Pass":
        """Even a pass that keeps no activations is traced, which shows the states that have trained weights below."""
        cores.rebalance()
        saving = nullcontext() if keeps else saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        with torch.set_grad_enabled(with_gradients), saving:
            self.loss = forward(self.chunk, self)
        self._mask = None
        return self

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        self.states[layer] = key, value
        if self._mask is None:
            own = torch.from_numpy(self.chunk.trie.visibility()).to(query.device)
            self._mask = Mask(torch.cat([own.new_ones(len(own), self.chunk.start), own], dim=1))
        keys = [each.states[layer][0][:, :, each.path] for each in self.ancestors]
        values = [each.states[layer][1][:, :, each.path] for each in self.ancestors]
        return self._mask.attend(query, torch.cat([*keys, key], dim=2), torch.cat([*values, value], dim=2), scale)

    def constants(self) -> KeysAndValues:
        """Its keys and values, cut off from the pass that made them."""
        return {layer: (_cut_off(key), _cut_off(value)) for layer, (key, value) in self.states.items()}

    def backward(self, constants: KeysAndValues) -> None:
        roots = [] if self.loss is None else [(self.loss, torch.ones_like(self.loss))]
        for layer, pair in constants.items():
            for state, constant in zip(self.states[layer], pair, strict=True):
                if constant.grad is not None:
                    roots.append((state, constant.grad))
        cores.rebalance()
        torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])


@dataclass(frozen=True)
class TreeWalk:
    forward: Forward
    with_gradients: bool
    in_lanes: bool

    def run(self, chunks: Sequence[Chunk], kept_nodes: int) -> None:
        """`kept_nodes` bounds the activations that are kept for chunks that wait for their descendants."""
        self._siblings([(chunk, []) for chunk in chunks], kept_nodes)

    def _siblings(self, siblings: Sequence[tuple[Chunk, list[_Ancestor]]], room: int) -> None:
        if self.in_lanes:
            share = room // max(1, min(cores.lanes(), len(siblings)))
            cores.spread(lambda sibling: self._descend(*sibling, share), siblings)
        else:
            for sibling in siblings:
                self._descend(*sibling, room)

    def _descend(self, chunk: Chunk, ancestors: list[_Ancestor], room: int) -> None:
        """A long sequence is a line of single children, which is followed in a loop to spare the call stack."""
        waiting: list[tuple[_Pass, KeysAndValues, bool]] = []
        while True:
            keeps = self.with_gradients and (not chunk.children or len(chunk.trie) <= room)
            room -= len(chunk.trie) * keeps
            made = _Pass(chunk, ancestors).run(self.forward, self.with_gradients, keeps)
            constants = made.constants() if chunk.children else {}
            waiting.append((made, constants, keeps))
            children = [(each, [*ancestors, _Ancestor(constants, _path(chunk, each))]) for each in chunk.children]
            if len(children) != 1:
                break
            chunk, ancestors = children[0]
        self._siblings(children, room)
        while waiting and self.with_gradients:
            made, constants, kept = waiting.pop()
            if not kept:
                made = _Pass(made.chunk, made.ancestors).run(self.forward, with_gradients=True, keeps=True)
            made.backward(constants)


def _cut_off(state: Tensor) -> Tensor:
    return state.detach().requires_grad_(state.requires_grad)


def _path(chunk: Chunk, child: Chunk) -> slice | list[int]:
    nodes = chunk.trie.path(child.hangs_from)
    return slice(nodes[0], nodes[-1] + 1) if nodes[-1] - nodes[0] + 1 == len(nodes) else nodes
