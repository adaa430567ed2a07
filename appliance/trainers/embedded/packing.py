"""From segments to forward passes in which each distinct prefix appears once."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from appliance.trainers.embedded.trie import Trie
from appliance.trainers.wire import TrainedSegment


@dataclass(eq=False)
class Pack:
    """A forward pass. Each list but `lengths` has one entry for each trained token."""

    trie: Trie = field(default_factory=Trie)
    nodes: list[int] = field(default_factory=list)
    """The node whose logits predict the token."""
    targets: list[int] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    """One over the trained tokens of the episode, across all its segments."""
    lengths: list[int] = field(default_factory=list)
    """The trained tokens of each segment."""


_TWO_LANES_BELOW = 0.85
"""A second thread speeds a pack up so little that even this share of it is quicker in a lane."""


def even_packs(segments: Sequence[TrainedSegment], max_nodes: int) -> list[Pack]:
    """For two lanes: a second pack repeats a prefix, so there are as few as keep both busy, and all of a size."""
    fewest = packs(segments, max_nodes)
    if not fewest or any(len(each.trie) > max_nodes for each in fewest):
        return fewest
    count, limits = len(fewest) + len(fewest) % 2, range(max_nodes // 16, max_nodes, max(1, max_nodes // 32))
    place = bisect.bisect_left(limits, True, key=lambda limit: len(packs(segments, limit)) <= count)
    even = packs(segments, limits[place]) if place < len(limits) else fewest
    alone = len(fewest) == 1 and max(len(each.trie) for each in even) > _TWO_LANES_BELOW * len(fewest[0].trie)
    return fewest if alone else even


def packs(segments: Sequence[TrainedSegment], max_nodes: int) -> list[Pack]:
    """A segment that is longer than `max_nodes` gets a pack to itself, so 0 means that nothing is shared."""
    trained: Counter[int] = Counter()
    for segment in segments:
        trained[segment.episode] += sum(segment.loss_mask[1:])
    result: list[Pack] = []
    for segment in sorted(segments, key=lambda each: list(each.tokens)):
        positions = [index for index, kept in enumerate(segment.loss_mask) if kept and index]
        if not positions:
            continue
        inputs = segment.tokens[: positions[-1]]
        if not result or len(result[-1].trie) + len(inputs) - len(result[-1].trie.match(inputs)) > max_nodes:
            result.append(Pack())
        pack = result[-1]
        path = pack.trie.add(inputs)
        pack.nodes += [path[index - 1] for index in positions]
        pack.targets += [segment.tokens[index] for index in positions]
        pack.sampled_logprobs += [segment.logprobs[index] for index in positions]
        pack.advantages += [segment.advantage] * len(positions)
        pack.weights += [1 / trained[segment.episode]] * len(positions)
        pack.lengths.append(len(positions))
    return result
