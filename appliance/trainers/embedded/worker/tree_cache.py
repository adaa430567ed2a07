"""Batched decoding with prefix reuse.

All sequences share one tree of keys and values, so each distinct prefix is computed and stored once. One forward pass
computes the new nodes of many sequences: the linear layers see them as one batch, and attention runs by cluster.

A pass with room to spare also computes guessed tokens. The sampler draws at each of them as it would have anyway, and
goes on only while it draws the guess, so a guess saves time and changes no probability.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from appliance.trainers.embedded.worker.attention import Mask, attend_to_part
from appliance.trainers.embedded.worker.clusters import Cluster, Numbers, Span, clustered, common_prefix
from appliance.trainers.embedded.worker.cpu import cores
from appliance.trainers.embedded.worker.prefix_tree import PrefixTree
from appliance.trainers.embedded.worker.sampling import Ahead
from appliance.trainers.embedded.worker.speculation import Guesser
from appliance.trainers.embedded.worker.trie import ROOT

# Each lane reads all the weights, which does not pay for fewer tokens.
_MIN_LANE_TOKENS = 24
_GUESSING_BATCH, _MOST_AHEAD = 640, 16
"""Guesses fill a pass up to so many tokens. A sequence may advance by so many more than one."""
_FEW_SEQUENCES = 10
"""With so few, the time goes to reading the weights, and a wrong guess costs next to nothing."""
_REPLY_RESERVE = 64
"""Room for each running reply. Replies that outgrow it take the cache past its budget for a while."""
_REMEMBERED_PROMPT = 8
_LEAST_COMMON = 128
"""A shorter prefix of all sequences is not worth an attention of its own."""
_HIDDEN = ("hidden", 0)


@dataclass
class Cursor:
    tokens: "array[int]"
    path: "array[int]"
    prompt_length: int
    reused: int
    computed: int = 0
    """So many nodes at the start of the path are known to be computed."""


class _Buffers:
    """Each layer's keys and values, and the last hidden state, with a row for each slot of the tree."""

    def __init__(self) -> None:
        self.rows = 1
        self.tensors: dict[tuple[str, int], Tensor] = {}

    def resize(self, rows: int) -> None:
        for name, old in self.tensors.items():
            self.tensors[name] = old.new_empty((rows, *old.shape[1:]))
            self.tensors[name][: self.rows] = old
        self.rows = rows

    def put(self, name: tuple[str, int], nodes: Tensor, states: Tensor) -> Tensor:
        if name not in self.tensors:
            self.tensors.setdefault(name, states.new_empty((self.rows, *states.shape[1:])))
        return self.tensors[name].index_copy_(0, nodes, states)


@dataclass(frozen=True)
class _Attention:
    """That of one forward pass."""

    buffers: _Buffers
    new_nodes: Tensor
    common: Tensor
    """The nodes that every query sees, if they are attended to apart from the clusters' own."""
    clusters: list[tuple[Tensor, Mask]]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys = self.buffers.put(("key", layer), self.new_nodes, key[0].transpose(0, 1))
        values = self.buffers.put(("value", layer), self.new_nodes, value[0].transpose(0, 1))
        queries = query.split_with_sizes([len(mask.visible) for _, mask in self.clusters], dim=2)
        pairs = zip(queries, self.clusters, strict=True)
        work = ((asking, _gathered(keys, nodes), _gathered(values, nodes), mask) for asking, (nodes, mask) in pairs)
        if not len(self.common):
            return torch.cat([mask.attend(q, k, v, scale) for q, k, v, mask in work], dim=2)
        parts = [attend_to_part(*each, scale) for each in work]
        own, own_weight = (torch.cat(each, dim=2) for each in zip(*parts, strict=True))
        common_states = _gathered(keys, self.common), _gathered(values, self.common)
        common, common_weight = attend_to_part(query, *common_states, None, scale)
        return own.lerp_(common, (common_weight - own_weight).sigmoid_().to(own.dtype))


def _gathered(buffer: Tensor, nodes: Tensor) -> Tensor:
    return buffer.index_select(0, nodes).transpose(0, 1)[None]


class TreeCache:
    def __init__(self, model: Any, device: str, budget_bytes: int) -> None:
        self._model = model
        self._device = device
        self._batch_tokens = 384 if device == "cpu" else 4096
        self._guesser = Guesser()
        self.computed_tokens = 0
        self.clear()
        # One token shows how large a token's states are.
        self.capacity = 1
        self._splits_attention = False
        with torch.no_grad():
            self._forward([Span(np.array([self._tree.child(ROOT, 0)]), 1)])
        self.capacity = budget_bytes // sum(each[0].nbytes for each in self._buffers.tensors.values())
        # The kernel that can merge parts of an attention needs keys and values of one size.
        head_sizes = {each.shape[-1] for name, each in self._buffers.tensors.items() if name != _HIDDEN}
        self._splits_attention = device == "cpu" and len(head_sizes) == 1
        self.clear()

    def __len__(self) -> int:
        return len(self._tree)

    def has_room(self, prompt: Sequence[int]) -> bool:
        known = self._tree.match(prompt)
        needed = self._tree.held_with(known) + len(prompt) - len(known)
        return needed + _REPLY_RESERVE * (self._sequences + 1) <= self.capacity

    def begin(self, tokens: Sequence[int]) -> Cursor:
        path = self._tree.match(tokens)
        reused = len(path)
        self._tree.hold(path)
        self._make_room(len(tokens) - reused)
        for token in tokens[reused:]:
            path.append(self._tree.child(path[-1] if path else ROOT, token))
        self._tree.hold(path[reused:])
        self._sequences += 1
        return Cursor(array("i", tokens), path, len(tokens), reused)

    def append(self, cursor: Cursor, token: int) -> None:
        cursor.tokens.append(token)
        cursor.path.append(self._tree.child(cursor.path[-1], token))
        self._tree.hold(cursor.path[-1:])

    def release(self, cursor: Cursor) -> None:
        self._tree.release(cursor.path)
        self._sequences -= 1
        self._guesser.remember(cursor.tokens[max(0, cursor.prompt_length - _REMEMBERED_PROMPT) :])

    def clear(self) -> None:
        """Forget every prefix. No sequence may be running."""
        self._tree = PrefixTree()
        self._buffers = _Buffers()
        self._sequences = 0

    def advance(self, cursors: Sequence[Cursor]) -> tuple[Tensor | None, list[Ahead]]:
        """Compute a batch. Returns logits, and each cursor's rows of them. It has none while its prompt is not done."""
        self._make_room(_GUESSING_BATCH + len(cursors))
        self._forward(self._spans(cursors))
        rows: dict[int, int] = {}
        aheads = []
        for cursor in cursors:
            nodes = self._computed_from(cursor.path[-1])
            guesses = [self._tree.tokens[node] for node in nodes[1:]]
            aheads.append(Ahead([rows.setdefault(node, len(rows)) for node in nodes], guesses))
        if not rows:
            return None, aheads
        return self._model.get_output_embeddings()(self._buffers.tensors[_HIDDEN][list(rows)]), aheads

    def _computed_from(self, node: int | None) -> list[int]:
        """The node, and those that came after it last time or were guessed, as far as they are computed."""
        nodes: list[int] = []
        while node is not None and self._tree.computed[node] and len(nodes) <= _MOST_AHEAD:
            nodes.append(node)
            node = self._tree.latest_child.get(node)
        return nodes

    def _make_room(self, nodes: int) -> None:
        """Looking for what to drop takes a while, so a little more goes at once."""
        if (excess := len(self._tree) + nodes - self.capacity) > 0:
            self._tree.evict(excess + self.capacity // 64)

    def _spans(self, cursors: Sequence[Cursor]) -> list[Span]:
        """What the next pass computes. A sequence whose next node is another's too waits for that one."""
        computed = self._tree.computed
        by_next_node: dict[int, Cursor] = {}
        for cursor in cursors:
            while cursor.computed < len(cursor.path) and computed[cursor.path[cursor.computed]]:
                cursor.computed += 1
            if cursor.computed < len(cursor.path):
                by_next_node.setdefault(cursor.path[cursor.computed], cursor)
        counts: list[tuple[Cursor, int]] = []
        room = self._lanes() * self._batch_tokens
        for cursor in sorted(by_next_node.values(), key=lambda each: len(each.path) - each.computed):
            if count := min(len(cursor.path) - cursor.computed, self._batch_tokens, room):
                counts.append((cursor, count))
                room -= count
        spare = max(0, _GUESSING_BATCH - sum(count for _, count in counts)) // max(1, len(counts))
        boldly = len(counts) <= _FEW_SEQUENCES
        return [self._span(cursor, count, min(spare, _MOST_AHEAD), boldly) for cursor, count in counts]

    def _span(self, cursor: Cursor, count: int, most_guesses: int, boldly: bool) -> Span:
        path = cursor.path[: cursor.computed + count]
        if most_guesses and len(path) == len(cursor.path):
            for token in self._guesser.guess(cursor.tokens, boldly)[:most_guesses]:
                path.append(self._tree.child(path[-1], token))
        return Span(np.array(path), len(path) - cursor.computed)

    def _forward(self, spans: list[Span]) -> None:
        if self._tree.slots > self._buffers.rows:
            self._buffers.resize(max(min(2 * self._tree.slots, self.capacity), self._tree.slots * 17 // 16))
        common = common_prefix(spans) if self._splits_attention and len(spans) > 1 else np.zeros(0, np.int64)
        common = common if len(common) >= _LEAST_COMMON else common[:0]
        clusters = clustered([span.without_first(len(common)) for span in spans])
        parts: list[list[Cluster]] = [[] for _ in range(self._lanes())]
        for cluster in sorted(clusters, key=lambda each: -each.queries):
            min(parts, key=_queries).append(cluster)
        total = _queries(clusters)
        if total:
            even = min(map(_queries, parts)) >= max(_MIN_LANE_TOKENS, total // 3)
            cores.spread(lambda part: self._compute(part, common), parts if even else [clusters])
        self.computed_tokens += total

    def _compute(self, clusters: list[Cluster], common: Numbers) -> None:
        spans = [span for cluster in clusters for span in cluster.spans]
        nodes = [node for span in spans for node in span.path[-span.count :].tolist()]
        positions = [len(common) + len(span.path) - back for span in spans for back in range(span.count, 0, -1)]
        tokens = [self._tree.tokens[node] for node in nodes]
        ids, position_ids = torch.tensor([[tokens], [positions]], device=self._device)
        sights = [cluster.nodes_and_visibility() for cluster in clusters]
        masks = [(self._tensor(seen), Mask(self._tensor(visible))) for seen, visible in sights]
        attention = _Attention(self._buffers, torch.tensor(nodes, device=self._device), self._tensor(common), masks)
        output = self._model.base_model(input_ids=ids, position_ids=position_ids, use_cache=False, tree=attention)
        self._buffers.put(_HIDDEN, attention.new_nodes, output.last_hidden_state[0])
        for node in nodes:
            self._tree.computed[node] = True

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def _lanes(self) -> int:
        return cores.lanes() if self._device == "cpu" else 1


def _queries(clusters: Sequence[Cluster]) -> int:
    return sum(cluster.queries for cluster in clusters)
