"""Token sequences with their common prefixes merged. Both the sampler and the optimizer compute on these."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

ROOT = -1


class Trie:
    """Nodes are numbered as they are added, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._last_rows: dict[int, npt.NDArray[np.bool_]] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_chain(self) -> bool:
        return self.positions[-1] == len(self) - 1

    def match(self, tokens: Sequence[int]) -> list[int]:
        """The nodes of the longest prefix of `tokens` that is here."""
        path, node = [], ROOT
        for token in tokens:
            if (node := self._children.get((node, token), ROOT)) == ROOT:
                break
            path.append(node)
        return path

    def child(self, parent: int, token: int) -> int:
        node = self._children.setdefault((parent, token), len(self))
        if node == len(self):
            self.tokens.append(token)
            self.parents.append(parent)
            self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
        return node

    def add(self, tokens: Sequence[int]) -> list[int]:
        node = ROOT
        return [node := self.child(node, token) for token in tokens]

    def visibility(self, start: int, end: int) -> npt.NDArray[np.bool_]:
        """For each node from `start` to `end`, which nodes it attends to: itself and its ancestors."""
        rows = np.zeros((end - start, end), dtype=np.bool_)
        known = self._last_rows
        for node, row in enumerate(rows, start):
            ancestor = node
            while ancestor != ROOT and ancestor not in known:
                row[ancestor] = True
                ancestor = self.parents[ancestor]
            if ancestor != ROOT:
                row[: ancestor + 1] = known[ancestor][: ancestor + 1]
            known[node] = row
        # The next nodes are nearly always children of these.
        self._last_rows = {node: rows[node - start].copy() for node in range(max(start, end - 64), end)}
        return rows
