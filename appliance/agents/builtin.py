"""A minimal agent with tools. It spends as little of a small model's context as it can."""

from collections.abc import Callable
from dataclasses import replace

from appliance.agents.attempt import Attempt
from appliance.agents.builtin_tools import TOOLS, ToolError, Tools, checked, clipped
from appliance.gateway.messages import ChatMessage, Reply, ToolCall
from appliance.gateway.session import Session

SYSTEM_PROMPT = (
    "You fix an issue in the repository at {root}. Find the cause, change the source rather than the tests, check your "
    "fix, and then call submit. Nobody will answer questions."
)
_STALLS = 3
"""So many replies in a row without a call end the episode."""
_LEAST_ROOM, _MOST_ROOM = 200, 16_000
_LOW_SHARE = 0.2


class BuiltinAgent:
    async def run(self, attempt: Attempt) -> None:
        session = attempt.chat.session
        conversation = session.new_conversation()
        tools = Tools(attempt.sandbox, (await attempt.sandbox.run("pwd")).output.strip())
        history = [ChatMessage("system", SYSTEM_PROMPT.format(root=tools.root)), ChatMessage("user", _task(attempt))]
        stalls, warned = 0, False
        while True:
            reply = await conversation.reply(history, TOOLS)
            if (stalls := 0 if reply.entry.calls else stalls + 1) == _STALLS:
                return
            left = session.budget.context - reply.prompt_tokens - reply.sampled_tokens
            # At three characters to a token, a result takes a ninth of the context, or a third of what is left.
            tools.room = max(_LEAST_ROOM, min(_MOST_ROOM, session.budget.context // 3, left))
            if (results := await _results(tools, reply)) is None:
                return
            results, size = _within(results, max(left // 2, 1), conversation.length)
            if (warning := _warning(session, left - size)) and (not warned or session.turns_left == 1):
                warned, results[-1] = True, replace(results[-1], text=f"{results[-1].text}\n\n{warning}")
            history += [reply.entry, *results]


async def _results(tools: Tools, reply: Reply) -> list[ChatMessage] | None:
    """None once the model has submitted."""
    results = [] if reply.entry.calls else [ChatMessage("user", _nudge(reply))]
    for call in reply.entry.calls:
        if call.name != "submit":
            results.append(ChatMessage("tool", await _result(tools, call), call_id=call.id))
        elif any(each.text.startswith("Error: ") for each in results):
            results.append(ChatMessage("tool", "Not submitted, because a call before it failed.", call_id=call.id))
        else:
            return None
    return results


def _within(results: list[ChatMessage], tokens: int, length: Callable[[str], int]) -> tuple[list[ChatMessage], int]:
    """Many calls at once, or text such as numbers, can take more tokens than their characters suggest."""
    if (size := sum(length(each.text) for each in results)) <= tokens:
        return results, size
    rooms = [max(_LEAST_ROOM, len(each.text) * tokens // size) for each in results]
    return [replace(each, text=clipped(each.text, room)) for each, room in zip(results, rooms, strict=True)], tokens


def _task(attempt: Attempt) -> str:
    command = attempt.visible_test_command
    return f"{attempt.problem}\n\nYou can test with: {command}" if command else attempt.problem


async def _result(tools: Tools, call: ToolCall) -> str:
    assert isinstance(call.arguments, dict)
    try:
        arguments = checked(call.name, call.arguments)
        result: str = await getattr(tools, call.name)(**arguments)
    except (ToolError, OSError, UnicodeError) as error:
        return f"Error: {clipped(str(error), tools.room + _LEAST_ROOM)}"
    return result


def _nudge(reply: Reply) -> str:
    if reply.finish == "length":
        return "Your reply was cut off, and nothing was run. Write less."
    if reply.malformed:
        return "That tool call was malformed, and nothing was run. Write it again in the given format."
    return "Call a tool. If you are done, call submit."


def _warning(session: Session, tokens_left: int) -> str:
    turns, budget = session.turns_left, session.budget
    if turns == 1:
        return "[This is your last turn. Make your fix, and submit.]"
    if turns <= max(2, _LOW_SHARE * budget.turns):
        return f"[{turns} turns are left. Make your fix now, and submit.]"
    if tokens_left < _LOW_SHARE * budget.context:
        return f"[About {max(tokens_left, 0)} tokens are left. Make your fix now, and submit.]"
    return ""
