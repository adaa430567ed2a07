"""An episode's conversations as whole messages, which any model's template can render. Tokens fit only one model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from appliance.gateway.clients.openai_wire import row_of, tool_row
from appliance.gateway.history import Key, as_shown, is_silent, key_of, lasting_places, shared_length
from appliance.gateway.messages import ChatMessage, Json, Reply, Tool
from appliance.utils.files import write_atomically

_FORMAT = 1


@dataclass
class _Thread:
    tools: list[Tool]
    keys: list[Key] = field(default_factory=list)
    messages: list[Json] = field(default_factory=list)
    flawed: list[int] = field(default_factory=list)
    """The places of the replies that were cut off, malformed or wrong on purpose."""


class Transcript:
    def __init__(self) -> None:
        self._threads: list[_Thread] = []
        self._newest: _Thread | None = None

    def add(self, entries: Sequence[ChatMessage], reply: Reply, tools: Sequence[Tool]) -> None:
        """`entries` is the whole history, tidied. One that was rewritten begins another conversation."""
        places = lasting_places(entries)
        keys = [key_of(entries[place]) for place in places]
        fitting = (each for each in self._threads if shared_length(each.keys, keys) == len(each.keys) < len(keys))
        same_tools = [each for each in fitting if sorted(map(repr, each.tools)) == sorted(map(repr, tools))]
        if not (thread := max(same_tools, key=lambda each: len(each.keys), default=None)):
            self._threads.append(thread := _Thread(list(tools)))
        for entry in as_shown(entries, places[len(thread.keys) - 1] + 1 if thread.keys else 0):
            # A reply that the agent hands us was not sampled in this conversation.
            thread.messages.append(_message(entry) | ({"weight": 0} if entry.role == "assistant" else {}))
        thread.keys = keys
        self._newest = thread
        if not is_silent(reply.entry):
            thread.flawed += [len(thread.messages)] * (reply.finish == "length" or reply.malformed)
            thread.messages.append(_message(reply.entry))
            thread.keys = [*keys, key_of(reply.entry)]

    def mark_flawed(self) -> None:
        """The newest reply stays in its conversation, but is not to be learnt."""
        if self._newest and (last := len(self._newest.messages) - 1) not in self._newest.flawed:
            self._newest.flawed.append(last)

    def write(self, path: Path) -> None:
        conversations = [
            {"messages": each.messages, "tools": list(map(tool_row, each.tools)), "flawed": each.flawed}
            for each in self._threads
        ]
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, json.dumps({"format": _FORMAT, "conversations": conversations}))


def conversations_in(path: Path) -> list[Json]:
    """Those that have a reply, the longest first."""
    found = json.loads(path.read_bytes())["conversations"]
    replied = (each for each in found if any(message["role"] == "assistant" for message in each["messages"]))
    return sorted(replied, key=lambda each: -len(each["messages"]))


def _message(entry: ChatMessage) -> Json:
    return row_of(entry) | ({"reasoning_content": entry.reasoning} if entry.reasoning else {})
