"""Telling whether a client's history is one that we have seen, whatever it has done to the form of it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from appliance.gateway.messages import Entry

Key = tuple[str, ...]

_BILLING = re.compile(r"(?m)^x-anthropic-billing-header:.*\n*")
_HAS_A_DIGIT = re.compile(r"\b[^\W\d]*\d\w*")


def tidied(entries: Iterable[Entry]) -> list[Entry]:
    """One system entry at most, one entry for each reply, and results in the order of their calls."""
    result: list[Entry] = []
    for entry in entries:
        last = result[-1] if result else None
        if entry.role == "system":
            if not (text := _BILLING.sub("", entry.text) if "x-anthropic" in entry.text else entry.text).strip():
                continue
            if last and last.role == "system":
                result[-1] = Entry("system", f"{last.text}\n\n{text}")
            else:
                # Many templates take a system message only at the start.
                result.append(Entry("user" if last else "system", text))
        elif last and entry.role == last.role == "assistant":
            text, reasoning = last.text + entry.text, last.reasoning + entry.reasoning
            result[-1] = replace(last, text=text, calls=last.calls + entry.calls, reasoning=reasoning)
        else:
            result.append(entry)
    for index, entry in enumerate(result):
        if len(entry.calls) > 1:
            # The model sees no ids, so only the order says which result is whose.
            order, end = {call.id: place for place, call in enumerate(entry.calls)}, index + 1
            while end < len(result) and result[end].role == "tool":
                end += 1
            result[index + 1 : end] = sorted(result[index + 1 : end], key=lambda each: order.get(each.call_id, 0))
    # Clients differ on whether to send back a reply that said nothing.
    return [entry for entry in result if not is_silent(entry)]


def is_silent(entry: Entry) -> bool:
    return entry.role == "assistant" and not entry.calls and not entry.text.strip()


def key_of(entry: Entry) -> Key:
    """A reply with calls is known by the ids that we gave them, since clients rewrite all the rest."""
    if entry.calls:
        return ("calls", *sorted(call.id for call in entry.calls))
    return (entry.role, entry.call_id, entry.text.strip())


def shared_length(known: Sequence[Key], asked: Sequence[Key]) -> int:
    for index, (old, new) in enumerate(zip(known, asked, strict=False)):
        if old != new and not (old[0] == new[0] == "system" and _lasting(old[2]) == _lasting(new[2])):
            return index
    return min(len(known), len(asked))


def _lasting(system: str) -> str:
    """A system prompt without what changes from request to request: the time, a counter, a checksum."""
    return _HAS_A_DIGIT.sub("0", system)
