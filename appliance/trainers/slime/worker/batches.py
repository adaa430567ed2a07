"""From an order to the batch that Slime accepts: a fixed number of episodes for each update, in even shares."""

from collections.abc import Sequence
from dataclasses import dataclass

from appliance.trainers.protocol import Command, TrainSample, minibatches


@dataclass(frozen=True)
class Row:
    """A segment as Slime counts it: the mask and the logprobs cover the tokens from the first trained one on."""

    episode: int
    advantage: float
    tokens: list[int]
    loss_mask: list[int]
    logprobs: list[float]


def padded(order: Command, updates: int, episodes: int, ranks: int) -> list[list[Row]]:
    """For each update, exactly `episodes` episodes in a multiple of `ranks` rows. What is added has no loss."""
    parts, spare = [], -1
    for segments in minibatches(order.segments, updates):
        rows = [_row(each) for each in segments if any(each.loss_mask[1:])]
        if (lacking := episodes - len({row.episode for row in rows})) < 0:
            raise ValueError(f"An update has {episodes - lacking} episodes, and Slime was told of {episodes}.")
        rows += [_placeholder(spare - each) for each in range(lacking)]
        rows += [_placeholder(rows[-1].episode)] * (-len(rows) % ranks)
        parts.append(rows)
        spare -= lacking
    return parts


def real_episodes(parts: Sequence[Sequence[Row]]) -> int:
    return len({row.episode for rows in parts for row in rows if any(row.loss_mask)})


def _row(segment: TrainSample) -> Row:
    first = segment.loss_mask.index(1, 1)
    end = len(segment.loss_mask) - segment.loss_mask[::-1].index(1)
    mask, logprobs = segment.loss_mask[first:end], segment.logprobs[first:end]
    return Row(segment.episode, segment.advantage, list(segment.tokens[:end]), list(mask), list(logprobs))


def _placeholder(episode: int) -> Row:
    return Row(episode, 0.0, [0, 0], [0], [0.0])
