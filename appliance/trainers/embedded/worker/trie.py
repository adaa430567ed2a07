"""Token sequences with their common prefixes merged."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

ROOT = -1


class Trie:
    """A tree of tokens. Nodes are numbered as they are added, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_one_sequence(self) -> bool:
        return self.positions[-1] == len(self) - 1

    def child(self, parent: int, token: int) -> int:
        """Return the node of `token` under `parent`, and add it if it is new."""
        node = self._children.setdefault((parent, token), len(self))
        if node == len(self):
            self.tokens.append(token)
            self.parents.append(parent)
            self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
        return node

    def add(self, tokens: Sequence[int]) -> list[int]:
        """Add a sequence, and return the nodes of its tokens."""
        path = []
        node = ROOT
        for token in tokens:
            node = self.child(node, token)
            path.append(node)
        return path

    def path(self, node: int) -> list[int]:
        """The nodes from the top down to this one."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def visibility(self) -> npt.NDArray[np.bool_]:
        """For each node, which nodes it attends to: itself and its ancestors."""
        rows = np.eye(len(self), dtype=np.bool_)
        for node, parent in enumerate(self.parents):
            if parent != ROOT:
                rows[node] |= rows[parent]
        return rows
