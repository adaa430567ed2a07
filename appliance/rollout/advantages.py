"""Advantages, computed once: within one task's group, and for each episode however many segments it has."""

from collections.abc import Sequence
from statistics import fmean, stdev

from appliance.recipe.schema import Recipe, TrainConfig
from appliance.records import Ending, Episode, Group, packed_segments
from appliance.trainers.protocol import Command, TrainSample

_LIMITS = (Ending.TURN_LIMIT, Ending.CONTEXT_LIMIT, Ending.TIME_LIMIT)


def advantages(rewards: Sequence[float], method: str, scale_by_std: bool) -> list[float]:
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    # Measuring against the mean of the others is measuring against the mean of all, times n / (n - 1).
    factor = len(rewards) / (len(rewards) - 1) if method == "leave_one_out" else 1.0
    spread = stdev(rewards) + 1e-6 if scale_by_std else 1.0
    mean = fmean(rewards)
    return [(reward - mean) * factor / spread for reward in rewards]


def assign_advantages(group: Group, train: TrainConfig) -> None:
    """Episodes without a reward get no advantage, and enter no baseline."""
    rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
    for episode, advantage in zip(group.scored, advantages(rewards, train.advantage, train.scale_by_std), strict=True):
        episode.advantage = advantage


def build_batch(step: int, groups: Sequence[Group], recipe: Recipe) -> Command | None:
    """The order to train `step`, or None if no episode did better or worse than its group."""
    kept = [
        (group, episode)
        for group in groups
        for episode in group.scored
        if not (recipe.train.mask_unfinished and _unfinished(episode))
    ]
    segments = tuple(
        TrainSample(group.id, episode.id, episode.advantage, *segment)
        for group, episode in kept
        if episode.advantage
        for segment in packed_segments(episode.turns)
    )
    if not segments:
        return None
    episodes, mean = sum(len(group.scored) for group in groups), recipe.train.loss_mean
    denominator = {
        "episode": episodes,
        "token": sum(len(turn.completion_ids) for _, episode in kept for turn in episode.turns),
        "constant": episodes * min(recipe.model.context, recipe.agent.max_turns * recipe.agent.max_turn_tokens),
    }[mean]
    return Command("train", step, segments, denominator, sum_tokens=mean != "episode")


def _unfinished(episode: Episode) -> bool:
    """An agent that stops after a reply was cut off seems to have finished. One that went on has recovered."""
    return episode.ending in _LIMITS or any(turn.finish == "turn_tokens" for turn in episode.turns[-1:])
