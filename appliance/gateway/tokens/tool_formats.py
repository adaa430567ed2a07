"""The formats in which models write tool calls. A reader raises `ValueError` for anything but a whole call."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from appliance.gateway.arguments import DECODER, coerce_arguments, is_too_deep
from appliance.gateway.messages import Json, Tool, ToolCall

TOOL_CALL_OPEN = "<tool_call>"
TOOL_CALL_CLOSE = "</tool_call>"
_CLOSING = re.compile(rf"\s*{TOOL_CALL_CLOSE}")
_SPACE = re.compile(r"\s*")
_FUNCTION = re.compile(r"\s*<function=([^<>\s]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
# A value may hold any of these tags. It ends where what follows could not be part of it by chance.
_VALUE_END = re.compile(rf"</parameter>(?=\s*<parameter=[^<>\n]+>|\s*</function>\s*{TOOL_CALL_CLOSE})")
_FUNCTION_END = re.compile(r"\s*</function>")
_NEXT_TAG = re.compile(rf"\n<parameter=[^<>\n]+>\n|\n</function>\s*{TOOL_CALL_CLOSE}")
_STRAY_TAGS = (TOOL_CALL_CLOSE, "<function=")


@dataclass(frozen=True)
class ToolFormat:
    """One way to write the body of a tool call, between the `<tool_call>` tags."""

    name: str
    read_body: Callable[[str, int], tuple[str, Json, int]]
    """Returns the name and arguments of the call whose body starts at an index, and where the body ends."""
    write_body: Callable[[str, Json], str]
    bare_values: bool
    """Whether each value is written as bare text, so that only the schema tells its type."""

    def write_call(self, name: str, arguments: Json) -> str:
        return f"{TOOL_CALL_OPEN}\n{self.write_body(name, arguments)}\n{TOOL_CALL_CLOSE}"

    def parse_calls(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        """Return the text around the calls, and the calls, without ids.

        One bad call raises `ValueError` for all, since the others may depend on it.
        """
        schemas = {tool.name: tool.parameters for tool in tools}
        prose = []
        calls = []
        at = 0
        while (start := text.find(TOOL_CALL_OPEN, at)) >= 0:
            prose.append(text[at:start])
            name, arguments, end = self.read_body(text, start + len(TOOL_CALL_OPEN))
            at = _expect(_CLOSING, text, end).end()
            calls.append(ToolCall("", name, coerce_arguments(arguments, schemas.get(name, {}), self.bare_values)))
        prose.append(text[at:])
        if any(tag in part for part in prose for tag in _STRAY_TAGS):
            raise ValueError("a call lacks its opening tag")
        if calls:
            text = "\n".join(filter(None, map(str.strip, prose)))
        return text, calls

    def describe_tools(self, tools: Sequence[Json]) -> str:
        """Return the part of a system prompt that offers the tools, for a template that knows none."""
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.write_call("name_of_the_tool", {"an_argument": "its value"})
        return (
            f"You can use these tools:\n<tools>\n{listed}\n</tools>\n\nCall one like this:\n{example}\n\n"
            "Its result comes back between <tool_response> and </tool_response>."
        )


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    match = pattern.match(text, at)
    if not match:
        raise ValueError(f"expected {pattern.pattern}")
    return match


def _read_json(text: str, at: int) -> tuple[str, Json, int]:
    try:
        call, end = DECODER.raw_decode(text, _expect(_SPACE, text, at).end())
        if not isinstance(call, dict) or call.keys() - {"name", "arguments"}:
            raise ValueError("a call has a name and arguments")
        name = call.get("name")
        arguments = call.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = DECODER.decode(arguments)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not name or not isinstance(name, str) or not isinstance(arguments, dict) or is_too_deep(arguments):
        raise ValueError("a call has a name and arguments")
    return name, arguments, end


def _read_xml(text: str, at: int) -> tuple[str, Json, int]:
    function = _expect(_FUNCTION, text, at)
    arguments: Json = {}
    at = function.end()
    while parameter := _PARAMETER.match(text, at):
        end = _VALUE_END.search(text, parameter.end())
        # Without its closing tag, a value would swallow the next argument or the next call.
        if not end or parameter[1] in arguments or _NEXT_TAG.search(text, parameter.end(), end.start()):
            raise ValueError("a parameter is repeated or not closed")
        arguments[parameter[1]] = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
        at = end.end()
    return function[1], arguments, _expect(_FUNCTION_END, text, at).end()


def _write_json(name: str, arguments: Json) -> str:
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def _write_xml(name: str, arguments: Json) -> str:
    parameters = ""
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        parameters += f"<parameter={key}>\n{text}\n</parameter>\n"
    return f"<function={name}>\n{parameters}</function>"


FORMATS = {
    "hermes": ToolFormat("hermes", _read_json, _write_json, bare_values=False),
    "qwen3_coder": ToolFormat("qwen3_coder", _read_xml, _write_xml, bare_values=True),
}
