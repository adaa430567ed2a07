"""The sampler's one tree of tokens. A node's number is its slot in the buffers of keys and values."""

from array import array
from collections.abc import Sequence

import numpy as np

from appliance.trainers.embedded.worker.trie import ROOT

_FIRST_SLOTS = 1024
_FREE = -1


class PrefixTree:
    """The tokens in the sampler's cache, with their common prefixes merged.

    Nodes that no sequence holds stay until their slots are needed, so that an episode's next turn finds them.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.computed: list[bool] = []
        self.latest_child: dict[int, int] = {}
        self._parents: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []
        self._users = np.zeros(_FIRST_SLOTS, np.int64)
        self._depths = np.zeros(_FIRST_SLOTS, np.int64)
        self._used_at = np.zeros(_FIRST_SLOTS, np.int64)
        self._releases = 0

    def __len__(self) -> int:
        return len(self._children)

    @property
    def slots(self) -> int:
        """One more than the highest node number so far."""
        return len(self.tokens)

    def match(self, tokens: Sequence[int]) -> "array[int]":
        """The nodes of the longest prefix of `tokens` that is here."""
        path = array("q")
        node = ROOT
        for token in tokens:
            node = self._children.get((node, token), ROOT)
            if node == ROOT:
                break
            path.append(node)
        return path

    def child(self, parent: int, token: int) -> int:
        """Return the node of `token` under `parent`, and add it if it is new."""
        node = self._children.get((parent, token))
        if node is None:
            node = self._free.pop() if self._free else self._new_slot()
            self._children[parent, token] = node
            self.tokens[node] = token
            self.computed[node] = False
            self._parents[node] = parent
            self._depths[node] = 0 if parent == ROOT else self._depths[parent] + 1
            self._used_at[node] = 0
        self.latest_child[parent] = node
        return node

    def hold(self, nodes: Sequence[int]) -> None:
        """Keep the nodes from being evicted until they are released."""
        self._users[np.array(nodes, np.int64)] += 1

    def release(self, path: Sequence[int]) -> None:
        """Release a whole path. It begins at the root, so no node counts as used later than its parent."""
        nodes = np.array(path, np.int64)
        self._releases += 1
        self._users[nodes] -= 1
        self._used_at[nodes] = self._releases

    def held_with(self, path: Sequence[int]) -> int:
        """How many nodes would be held if `path` were held too."""
        newly_held = np.count_nonzero(self._users[np.array(path, np.int64)] == 0)
        return int(np.count_nonzero(self._users) + newly_held)

    def evict(self, count: int) -> None:
        """Drop up to so many nodes that nobody holds: the least recently used, and children before their parents."""
        idle = np.flatnonzero((self._users[: self.slots] == 0) & (self._used_at[: self.slots] != _FREE))
        oldest_first = idle[np.lexsort((-self._depths[idle], self._used_at[idle]))]
        for node in oldest_first[:count].tolist():
            parent = self._parents[node]
            del self._children[parent, self.tokens[node]]
            if self.latest_child.get(parent) == node:
                del self.latest_child[parent]
            self._used_at[node] = _FREE
            self._free.append(node)

    def _new_slot(self) -> int:
        if self.slots == len(self._users):
            self._users = np.pad(self._users, (0, self.slots))
            self._depths = np.pad(self._depths, (0, self.slots))
            self._used_at = np.pad(self._used_at, (0, self.slots))
        self.tokens.append(0)
        self.computed.append(False)
        self._parents.append(ROOT)
        return self.slots - 1
