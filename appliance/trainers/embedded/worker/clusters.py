"""Groups the sequences of a forward pass, so that keys which several of them attend to are read once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

NodeArray = npt.NDArray[np.int64]

# Costs are in products of one query and one key. A masked product costs as much as any other.
_KEY_COST = 8
_CLUSTER_COST = 3000


@dataclass(frozen=True)
class Span:
    """The last `count` nodes of a path from the root, which are to be computed. The nodes before them have been."""

    path: NodeArray
    count: int

    def without_first(self, nodes: int) -> "Span":
        return Span(self.path[nodes:], self.count)


@dataclass
class AttentionBatch:
    """Spans of tokens with shared prefixes, whose attention is computed in one masked call."""

    spans: list[Span] = field(default_factory=list)
    queries: int = 0
    keys: int = 0
    _shared: list[int] = field(default_factory=list)
    """How many nodes each span's path has in common with the one before it."""

    def add(self, span: Span, shared: int) -> None:
        self.spans.append(span)
        self._shared.append(shared)
        self.queries += span.count
        self.keys += len(span.path) - shared

    def nodes_and_visibility(self) -> tuple[NodeArray, npt.NDArray[np.bool_]]:
        """Return the nodes whose keys it reads, and which of them each query sees."""
        visible = np.zeros((self.queries, self.keys), np.bool_)
        columns = np.zeros(0, np.int64)
        row = 0
        column = 0
        for span, shared in zip(self.spans, self._shared, strict=True):
            length = len(span.path)
            columns = np.concatenate([columns[:shared], np.arange(column, column + length - shared)])
            visible[row : row + span.count, columns] = np.tri(span.count, length, length - span.count, np.bool_)
            row += span.count
            column += length - shared
        pieces = [span.path[shared:] for span, shared in zip(self.spans, self._shared, strict=True)]
        return np.concatenate(pieces), visible


def common_prefix(spans: Sequence[Span]) -> NodeArray:
    """The computed nodes that begin every path, such as those of a system prompt."""
    first = spans[0].path
    shared = min(_shared_length(first, span.path) for span in spans)
    computed = min(len(span.path) - span.count for span in spans)
    return first[: min(shared, computed)]


def cluster_spans(spans: Sequence[Span]) -> list[AttentionBatch]:
    """Group the spans. Sorting makes neighbours of common prefixes. Each joins the one before if that is cheaper."""
    clusters: list[AttentionBatch] = []
    for span in sorted(spans, key=lambda span: span.path.tobytes()):
        if clusters:
            last = clusters[-1]
            shared = _shared_length(last.spans[-1].path, span.path)
            together = _cost(last.queries + span.count, last.keys + len(span.path) - shared)
            if together <= _cost(last.queries, last.keys) + _cost(span.count, len(span.path)):
                last.add(span, shared)
                continue
        clusters.append(AttentionBatch())
        clusters[-1].add(span, 0)
    return clusters


def _cost(queries: int, keys: int) -> int:
    return _CLUSTER_COST + keys * (_KEY_COST + queries)


def _shared_length(first: NodeArray, second: NodeArray) -> int:
    """The length of two paths' common prefix. Counting is enough, as paths in a tree never meet again once parted."""
    length = min(len(first), len(second))
    return int(np.count_nonzero(first[:length] == second[:length]))
