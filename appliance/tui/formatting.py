"""Numbers and outcomes in few characters. No meaning rests on colour alone."""

import math
import time
from collections.abc import Sequence

from rich.text import Text

from appliance.store.browser import LIMITS
from appliance.store.describe import duration
from appliance.store.views import EpisodeView

LEGEND = "+ solved  - failed  T limit  E error  x cancelled  > running"
# Without the tallest, which would run into the row above.
_BLOCKS = "▁▂▃▄▅▆"


def number(value: float | None, form: str = ".3g") -> Text:
    if value is None:
        return Text("-", "dim")
    if not math.isfinite(value):
        return Text("NaN" if math.isnan(value) else f"{value:f}", "bold red")
    return Text(f"{value:,.0f}" if form == ".3g" and 1000 <= abs(value) < 1e9 else format(value, form))


def change(value: float | None) -> Text:
    text = number(value, "+.2f")
    if value and abs(value) >= 0.005:
        text.stylize("green" if value > 0 else "red")
    return text


def count(value: float) -> str:
    return f"{value / 1e6:.1f}M" if value >= 1e6 else f"{value / 1e3:.0f}k" if value >= 1e4 else f"{value:.0f}"


def size(value: float) -> str:
    gib = value / 2**30
    return (
        f"{gib / 1024:.1f}T"
        if gib >= 1024
        else f"{gib:.0f}G"
        if gib >= 10
        else f"{gib:.1f}G"
        if gib >= 1
        else f"{gib * 1024:.0f}M"
    )


def clock(moment: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(moment))


def trend(values: Sequence[float | None], low: float | None = None, high: float | None = None) -> Text:
    """A gap where there is no value, and ! where it is not finite."""
    finite = [each for each in values if each is not None and math.isfinite(each)]
    low = min(finite, default=0) if low is None else low
    span = (max(finite, default=0) if high is None else high) - low or math.inf

    def block(value: float | None) -> str:
        if value is None or not math.isfinite(value):
            return " " if value is None else "!"
        share = (value - low) / span
        return _BLOCKS[round((len(_BLOCKS) - 1) * min(1, max(0, share))) if math.isfinite(share) else 0]

    return Text("".join(map(block, values)), "cyan")


def mark(episode: EpisodeView) -> tuple[str, str]:
    """A sign from `LEGEND`, and its style."""
    if not episode.ending:
        return ">", "cyan"
    if episode.reward is None:
        return ("x", "dim") if episode.ending == "cancelled" else ("E", "bold magenta")
    if episode.reward >= 1:
        return "+", "green"
    return ("T", "yellow") if episode.ending in LIMITS else ("-", "red")


def lasted(episode: EpisodeView) -> str:
    return "" if episode.ending and not episode.ended else duration((episode.ended or time.time()) - episode.began)


def state(episode: EpisodeView) -> str:
    return (episode.ending or episode.phase).replace("_", " ")


def notes(episode: EpisodeView) -> str:
    return ", ".join(filter(None, [episode.error_class, *episode.flags])).replace("_", " ")


def rank(episode: EpisodeView) -> tuple[float, float, int]:
    """Sorts from worst to best: by reward, then by how hard training pushes, then the longer first."""
    return episode.reward if episode.reward is not None else math.inf, episode.advantage or 0, -episode.sampled_tokens


def worst(episodes: Sequence[EpisodeView]) -> EpisodeView:
    return min(episodes, key=rank)


def best(episodes: Sequence[EpisodeView]) -> EpisodeView:
    return max([each for each in episodes if each.reward is not None] or episodes, key=rank)
