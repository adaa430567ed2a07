"""Telling whether a client's history is one that we have seen, whatever it has done to the form of it."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

from appliance.gateway.messages import ChatMessage

Key = tuple[str, ...]

_BILLING = re.compile(r"(?m)^x-anthropic-billing-header:.*\n*")
# A date, a time, the value of a name=value, a hash or a long number.
_PASSING = re.compile(
    r"\d{4}-\d\d-\d\d|\d\d?:\d\d[\d:.]*|(?<=\w=)(?=[a-z]{0,40}\d)\w+|\b(?=[a-f]{0,40}\d)[\da-f][\da-f-]{4,}\b"
)
_LONGEST_SYSTEM = 200_000


def tidied(entries: Iterable[ChatMessage]) -> list[ChatMessage]:
    """One entry for each reply and each run of system messages, and results in the order of their calls."""
    result: list[ChatMessage] = []
    for role, group in groupby(entries, attrgetter("role")):
        run = list(group)
        if role == "system":
            texts = (_BILLING.sub("", each.text) if "x-anthropic" in each.text else each.text for each in run)
            run = [ChatMessage(role, text)] if (text := "\n\n".join(each for each in texts if each.strip())) else []
        elif role == "assistant" and len(run) > 1:
            text, reasoning = "".join(each.text for each in run), "".join(each.reasoning for each in run)
            run = [ChatMessage(role, text, tuple(call for each in run for call in each.calls), reasoning)]
        elif role == "tool" and len(run) > 1 and result:
            # The model sees no ids, so only the order says which result is whose.
            order = {call.id: place for place, call in enumerate(result[-1].calls)}
            run.sort(key=lambda each: order.get(each.call_id, 0))
        # Clients differ on whether to send back a reply that said nothing.
        result += [each for each in run if not is_silent(each)]
    return result


def is_silent(entry: ChatMessage) -> bool:
    return entry.role == "assistant" and not entry.calls and not entry.text.strip()


def lasting_places(entries: Sequence[ChatMessage]) -> list[int]:
    """A later system message is shown when it is new, and may be gone or moved in the next request."""
    return [place for place, entry in enumerate(entries) if not place or entry.role != "system"]


def as_shown(entries: Sequence[ChatMessage], start: int) -> list[ChatMessage]:
    """Many templates take a system message only at the start."""
    shown = enumerate(entries[start:], start)
    return [ChatMessage("user", each.text) if place and each.role == "system" else each for place, each in shown]


def key_of(entry: ChatMessage) -> Key:
    """A reply with calls is known by the ids that we gave them, since clients rewrite all the rest."""
    if entry.calls:
        return ("assistant", "calls", *sorted(call.id for call in entry.calls))
    text = entry.text.strip()
    if entry.role == "assistant" and text.startswith("<think>"):
        text = text.rpartition("</think>")[2].strip()
    return (entry.role, entry.call_id, text)


def shared_length(known: Sequence[Key], asked: Sequence[Key]) -> int:
    for index, (old, new) in enumerate(zip(known, asked, strict=False)):
        if old != new and not (old[0] == new[0] == "system" and _alike(old[2], new[2])):
            return index
    return min(len(known), len(asked))


def _alike(old: str, new: str) -> bool:
    return max(len(old), len(new)) <= _LONGEST_SYSTEM and _lasting(old) == _lasting(new)


@lru_cache(128)
def _lasting(system: str) -> str:
    return _PASSING.sub("0", system)
