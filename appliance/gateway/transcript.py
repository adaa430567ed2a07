"""An episode's conversations as whole messages, which any model's template can render. Tokens fit only one model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from appliance.gateway.clients.openai_wire import message_json, tool_json
from appliance.gateway.history import (
    MessageKey,
    demote_system_messages,
    is_silent,
    message_key,
    shared_length,
    stable_indices,
)
from appliance.gateway.messages import ChatMessage, Json, Reply, Tool
from appliance.utils.files import write_atomically

_FORMAT = 1


@dataclass
class _Thread:
    """One line of conversation."""

    tools: list[Tool]
    keys: list[MessageKey] = field(default_factory=list)
    messages: list[Json] = field(default_factory=list)
    flawed: list[int] = field(default_factory=list)
    """The indices of the replies that were cut off, malformed or wrong on purpose."""


class Transcript:
    """Collects one episode's conversations, in the form of Chat Completions."""

    def __init__(self) -> None:
        self._threads: list[_Thread] = []
        self._newest: _Thread | None = None

    def add(self, history: Sequence[ChatMessage], reply: Reply, tools: Sequence[Tool]) -> None:
        """Record a reply to a whole, normalized history. A history that was rewritten begins another conversation."""
        indices = stable_indices(history)
        keys = [message_key(history[index]) for index in indices]
        thread = self._thread_for(keys, tools)
        first_new = indices[len(thread.keys) - 1] + 1 if thread.keys else 0
        for message in demote_system_messages(history, first_new):
            record = _record_of(message)
            if message.role == "assistant":
                # A reply that the agent hands us was not sampled in this conversation.
                record["weight"] = 0
            thread.messages.append(record)
        thread.keys = keys
        self._newest = thread
        if not is_silent(reply.message):
            if reply.finish == "length" or reply.malformed:
                thread.flawed.append(len(thread.messages))
            thread.messages.append(_record_of(reply.message))
            thread.keys = [*keys, message_key(reply.message)]

    def mark_flawed(self) -> None:
        """Mark the newest reply as one that stays in its conversation, but is not to be learnt."""
        if not self._newest:
            return
        last = len(self._newest.messages) - 1
        if last not in self._newest.flawed:
            self._newest.flawed.append(last)

    def write(self, path: Path) -> None:
        conversations = [
            {"messages": thread.messages, "tools": list(map(tool_json, thread.tools)), "flawed": thread.flawed}
            for thread in self._threads
        ]
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, json.dumps({"format": _FORMAT, "conversations": conversations}))

    def _thread_for(self, keys: list[MessageKey], tools: Sequence[Tool]) -> _Thread:
        """Return the longest thread with the same tools that `keys` continue, or else add a new one."""
        candidates = [
            thread
            for thread in self._threads
            if shared_length(thread.keys, keys) == len(thread.keys) < len(keys)
            and sorted(map(repr, thread.tools)) == sorted(map(repr, tools))
        ]
        if candidates:
            return max(candidates, key=lambda thread: len(thread.keys))
        self._threads.append(_Thread(list(tools)))
        return self._threads[-1]


def conversations_in(path: Path) -> list[Json]:
    """Read a transcript's conversations that have a reply, the longest first."""
    conversations = json.loads(path.read_bytes())["conversations"]
    return sorted(filter(_has_reply, conversations), key=lambda conversation: -len(conversation["messages"]))


def _has_reply(conversation: Json) -> bool:
    return any(message["role"] == "assistant" for message in conversation["messages"])


def _record_of(message: ChatMessage) -> Json:
    record = message_json(message)
    if message.reasoning:
        record["reasoning_content"] = message.reasoning
    return record
