"""Formats numbers and episode outcomes in few characters. No meaning rests on colour alone."""

import math
import time
from collections.abc import Sequence

from rich.text import Text

from appliance.store.browser import LIMIT_ENDINGS
from appliance.store.describe import format_duration
from appliance.store.views import EpisodeView

LEGEND = "+ solved  - failed  T limit  E error  x cancelled  > running"
# The tallest blocks are left out, because they would run into the row above.
_BLOCKS = "▁▂▃▄▅▆"
_DEFAULT_FORMAT = ".3g"


def number_text(value: float | None, spec: str = _DEFAULT_FORMAT) -> Text:
    """Format a number. A missing one is a dash, and one that is not finite is red."""
    if value is None:
        return Text("-", "dim")
    if not math.isfinite(value):
        return Text("NaN" if math.isnan(value) else f"{value:f}", "bold red")
    if spec == _DEFAULT_FORMAT and 1000 <= abs(value) < 1e9:
        return Text(f"{value:,.0f}")
    return Text(format(value, spec))


def change_text(value: float | None) -> Text:
    """Format a difference with its sign, green if it is a rise and red if it is a fall."""
    text = number_text(value, "+.2f")
    if value and abs(value) >= 0.005:
        text.stylize("green" if value > 0 else "red")
    return text


def short_count(value: float) -> str:
    if value >= 1e6:
        return f"{value / 1e6:.1f}M"
    if value >= 1e4:
        return f"{value / 1e3:.0f}k"
    return f"{value:.0f}"


def short_size(size_bytes: float) -> str:
    gib = size_bytes / 2**30
    if gib >= 1024:
        return f"{gib / 1024:.1f}T"
    if gib >= 10:
        return f"{gib:.0f}G"
    if gib >= 1:
        return f"{gib:.1f}G"
    return f"{gib * 1024:.0f}M"


def local_time(timestamp: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(timestamp))


def sparkline(values: Sequence[float | None], low: float | None = None, high: float | None = None) -> Text:
    """Draw one block for each value, with a gap where it is missing and `!` where it is not finite."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    bottom = min(finite, default=0) if low is None else low
    top = max(finite, default=0) if high is None else high
    span = (top - bottom) or math.inf

    def block(value: float | None) -> str:
        if value is None:
            return " "
        if not math.isfinite(value):
            return "!"
        share = (value - bottom) / span
        if not math.isfinite(share):
            return _BLOCKS[0]
        return _BLOCKS[round((len(_BLOCKS) - 1) * min(1, max(0, share)))]

    return Text("".join(map(block, values)), "cyan")


def outcome_sign(episode: EpisodeView) -> tuple[str, str]:
    """The episode's sign from `LEGEND`, and the style of that sign."""
    if not episode.ending:
        return ">", "cyan"
    if episode.reward is None:
        return ("x", "dim") if episode.ending == "cancelled" else ("E", "bold magenta")
    if episode.reward >= 1:
        return "+", "green"
    return ("T", "yellow") if episode.ending in LIMIT_ENDINGS else ("-", "red")


def episode_duration(episode: EpisodeView) -> str:
    """How long the episode took, or has taken so far. It is empty if the time of its end is unknown."""
    if episode.ending and not episode.ended:
        return ""
    return format_duration((episode.ended or time.time()) - episode.began)


def episode_state(episode: EpisodeView) -> str:
    """The episode's ending, or its phase while it runs."""
    return (episode.ending or episode.phase).replace("_", " ")


def episode_notes(episode: EpisodeView) -> str:
    """The episode's error class and flags."""
    return ", ".join(filter(None, [episode.error_class, *episode.flags])).replace("_", " ")


def _rank(episode: EpisodeView) -> tuple[float, float, int]:
    """A sort key from worst to best: by reward, then by advantage, then the longer first. Unscored ones are last."""
    reward = math.inf if episode.reward is None else episode.reward
    return reward, episode.advantage or 0, -episode.sampled_tokens


def worst_episode(episodes: Sequence[EpisodeView]) -> EpisodeView:
    return min(episodes, key=_rank)


def best_episode(episodes: Sequence[EpisodeView]) -> EpisodeView:
    scored = [episode for episode in episodes if episode.reward is not None]
    return max(scored or episodes, key=_rank)
