"""From segments to forward passes in which each distinct prefix appears once, however long it is."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from appliance.trainers.embedded.worker.trie import ROOT, Trie
from appliance.trainers.protocol import TrainSample

_LEAST_CHUNK_SHARE = 1 / 8
"""A pass reads all the weights. Branches that fill less of a chunk than this stay with their parent."""


@dataclass(eq=False)
class Chunk:
    """One forward pass: the tops of some branches of a pack that hang from the same token."""

    start: int = 0
    """The position of its first tokens, which is the length of the prefix that all of it attends to."""
    trie: Trie = field(default_factory=Trie)
    hangs_from: int = ROOT
    """The node of its parent chunk at which that prefix ends."""
    children: list["Chunk"] = field(default_factory=list)
    """The ones with the most work below them come first."""
    places: list[int] = field(default_factory=list)
    """The trained tokens of the pack that it predicts."""
    nodes: list[int] = field(default_factory=list)
    """For each of `places`, the node whose logits predict it."""


@dataclass(eq=False)
class Pack:
    """Segments merged into a tree. Each list but `lengths` and `chunks` has one entry for each trained token."""

    targets: list[int] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    """One over the trained tokens of the episode, across all its segments."""
    lengths: list[int] = field(default_factory=list)
    """The trained tokens of each segment."""
    chunks: list[Chunk] = field(default_factory=list)
    """Those that begin at the first position."""
    size: int = 0
    """The distinct tokens that are computed."""

    @property
    def is_one_pass(self) -> bool:
        return len(self.chunks) == 1 and not self.chunks[0].children


def packs(segments: Sequence[TrainSample], chunk_nodes: int) -> list[Pack]:
    """One pack, in chunks of at most `chunk_nodes`. With 0, each segment is a pack and a single pass of its own."""
    trained: Counter[int] = Counter()
    for segment in segments:
        trained[segment.episode] += sum(segment.loss_mask[1:])
    ordered = sorted((each for each in segments if any(each.loss_mask[1:])), key=lambda each: list(each.tokens))
    if not chunk_nodes:
        return [_pack([segment], trained, len(segment.tokens)) for segment in ordered]
    return [_pack(ordered, trained, chunk_nodes)] if ordered else []


def _pack(segments: Sequence[TrainSample], trained: Counter[int], chunk_nodes: int) -> Pack:
    pack = Pack()
    trie = Trie()
    predicting: list[int] = []
    for segment in segments:
        positions = [index for index, kept in enumerate(segment.loss_mask) if kept and index]
        path = trie.add(segment.tokens[: positions[-1]])
        predicting += [path[index - 1] for index in positions]
        pack.targets += [segment.tokens[index] for index in positions]
        pack.sampled_logprobs += [segment.logprobs[index] for index in positions]
        pack.advantages += [segment.advantage] * len(positions)
        pack.weights += [1 / trained[segment.episode]] * len(positions)
        pack.lengths.append(len(positions))
    pack.size = len(trie)
    pack.chunks, homes = _split(trie, chunk_nodes)
    for place, node in enumerate(predicting):
        chunk, own_node = homes[node]
        chunk.places.append(place)
        chunk.nodes.append(own_node)
    return pack


def _split(trie: Trie, limit: int) -> tuple[list[Chunk], list[tuple[Chunk, int]]]:
    """The first chunks, and for each node of the trie its chunk and its number there."""
    beginning_at = _cuts(trie, limit)
    root = Chunk()
    homes: list[tuple[Chunk, int]] = []
    begun: list[tuple[Chunk, Chunk]] = []
    for node, (token, parent) in enumerate(zip(trie.tokens, trie.parents, strict=True)):
        chunk, own_parent = (root, ROOT) if parent == ROOT else homes[parent]
        if child := beginning_at.get(node):
            if not len(child.trie):
                child.start = trie.positions[node]
                child.hangs_from = own_parent
                chunk.children.append(child)
                begun.append((child, chunk))
            chunk, own_parent = child, ROOT
        homes.append((chunk, chunk.trie.child(own_parent, token)))
    work: Counter[Chunk] = Counter()
    for child, chunk in reversed(begun):
        work[child] += len(child.trie)
        work[chunk] += work[child]
    for chunk in work:
        chunk.children.sort(key=work.__getitem__, reverse=True)
    return root.children, homes


def _cuts(trie: Trie, limit: int) -> dict[int, Chunk]:
    """An empty chunk for each node at which one begins. They fill from the leaves up, since a leaf is computed once."""
    branches: dict[int, dict[int, int]] = defaultdict(dict)
    cuts: dict[int, Chunk] = {}
    for node in range(len(trie) - 1, ROOT - 1, -1):
        sizes = branches.pop(node, {})
        if node == ROOT or sum(sizes.values()) >= limit:
            bins = _even_bins(sizes, limit)
            stays = node != ROOT and sum(bins[-1].values()) < _LEAST_CHUNK_SHARE * limit
            sizes = bins.pop() if stays else {}
            for members in bins:
                cuts |= dict.fromkeys(members, Chunk())
        if node != ROOT:
            branches[trie.parents[node]][node] = 1 + sum(sizes.values())
    return cuts


def _even_bins(sizes: dict[int, int], limit: int) -> list[dict[int, int]]:
    """Few bins of about one size, none over the limit, and the fullest first."""
    bins: list[dict[int, int]] = [{} for _ in range(-(-sum(sizes.values()) // limit))]
    for node in sorted(sizes, key=sizes.__getitem__, reverse=True):
        emptiest = min(bins, key=lambda each: sum(each.values()))
        if sum(emptiest.values()) + sizes[node] > limit:
            bins.append(emptiest := {})
        emptiest[node] = sizes[node]
    return sorted(filter(None, bins), key=lambda each: -sum(each.values()))
