"""From a conversation to tokens by the model's own chat template, and from the model's text to a reply."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import jinja2

from appliance.errors import UserError
from appliance.gateway.arguments import DECODER, too_deep
from appliance.gateway.messages import ChatMessage, Json, Tool, ToolCall
from appliance.gateway.tokens.model_files import load_template, read_json
from appliance.gateway.tokens.tokenizer import Tokenizer
from appliance.gateway.tokens.tool_formats import FORMATS, TOOL_CALL_OPEN, ToolFormat

_THINK, _THOUGHT = "<think>", "</think>"
_MARK = secrets.token_hex(12)
_PROBE_ARGUMENTS = {"text": '    "é" < 1\n', "count": 3, "flag": True, "items": ["a", 1]}
_PROBE_TYPES = {"text": "string", "count": "integer", "flag": "boolean", "items": "array"}
_PROBE_TOOL = Tool(f"t{_MARK}", "", {"type": "object", "properties": {k: {"type": v} for k, v in _PROBE_TYPES.items()}})
_PROBE_CALL = ToolCall("", _PROBE_TOOL.name, _PROBE_ARGUMENTS)


class ChatTemplate:
    def __init__(self, folder: Path, tool_format: str = "auto", thinking: bool | str = "auto") -> None:
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._variables: Json = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, dict | str)
        }
        self._tokenizer = Tokenizer(folder, self._variables.get("eos_token", ""))
        self._template = load_template(folder, settings.get("chat_template"))
        self._wanted_format = tool_format
        self.stop_ids = self._tokenizer.stop_ids
        self.text = self._tokenizer.text
        if isinstance(thinking, bool):
            self._set_thinking(thinking)

    def opening(self, entries: Sequence[ChatMessage], prefill: str = "", tools: Sequence[Tool] = ()) -> list[int]:
        return self._tokenizer.encoded(self._rendered(entries, tools) + self._tokenizer.escape_special_tokens(prefill))

    def continuation(self, last_sampled: int, entries: Sequence[ChatMessage], prefill: str = "") -> list[int]:
        """The tokens that close the model's last reply, add `entries`, and open the next reply."""
        rendered = self._rendered([ChatMessage("user", "."), ChatMessage("assistant", _MARK), *entries], ())
        if _MARK not in rendered:
            raise UserError("The model's chat template leaves out earlier replies.", "Set agent.max_turns = 1.")
        tokens = self._tokenizer.encoded(rendered.partition(_MARK)[2] + self._tokenizer.escape_special_tokens(prefill))
        return tokens[1:] if last_sampled in self.stop_ids and tokens[:1] == [last_sampled] else tokens

    def reply(self, entry: ChatMessage) -> list[int]:
        """The tokens that the model would have sampled to give this reply, up to its end."""
        question = ChatMessage("user", ".")
        opening = self._rendered([question], ())
        reasoning, closed, rest = entry.text.partition(_THOUGHT)
        if closed and not entry.reasoning and self._shows_reasoning:
            entry = replace(entry, text=rest.lstrip("\n"), reasoning=reasoning.removeprefix(_THINK).strip("\n"))
        # With thinking turned off, the opening has closed the reasoning already.
        for whole in (self._rendered([question, each], (), False) for each in (entry, replace(entry, reasoning=""))):
            if whole.startswith(opening):
                text = whole.removeprefix(opening)
                break
        else:
            calls = [self.tool_format.written(call.name, _mapping(call.arguments)) for call in entry.calls]
            text = self._tokenizer.escape_special_tokens("\n".join(filter(None, [entry.text, *calls])))
        tokens = [*self._tokenizer.encoded(text), *self.stop_ids[-1:]]
        return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in self.stop_ids), None)]

    def length(self, text: str) -> int:
        return len(self._tokenizer.encoded(self._tokenizer.escape_special_tokens(text)))

    def reasoning_and_rest(self, text: str, may_call: bool = False) -> tuple[str, str]:
        if not self._opens_thinking and not text.lstrip().startswith(_THINK):
            return "", text
        reasoning, closed, rest = text.lstrip().removeprefix(_THINK).partition(_THOUGHT)
        if not closed and may_call and (at := reasoning.find(TOOL_CALL_OPEN)) >= 0:
            # Models often go from their reasoning straight into a call.
            reasoning, rest = reasoning[:at], reasoning[at:]
        return reasoning.strip("\n"), rest.lstrip("\n")

    def prove_tools(self) -> str:
        """The name of the tool format, once a call has been rendered and read back unchanged."""
        chosen, native = self._tools
        if not self._survives(chosen, native):
            raise UserError(
                f"A {chosen.name} tool call does not survive the model's chat template.", "Use another model."
            )
        if _MARK not in self._rendered(
            [ChatMessage("user", "."), ChatMessage("assistant", "."), ChatMessage("tool", _MARK)], ()
        ):
            raise UserError("The model's chat template leaves out the results of tools.", "Use another model.")
        return chosen.name

    @property
    def tool_format(self) -> ToolFormat:
        return self._tools[0]

    @cached_property
    def _tools(self) -> tuple[ToolFormat, bool]:
        """The format, and whether the template renders it. Otherwise we describe the tools ourselves."""
        wanted, question = self._wanted_format, [ChatMessage("user", ".")]
        own = next((each for each in FORMATS.values() if self._survives(each, native=True)), None)
        if own and wanted not in ("auto", own.name):
            cause = f"model.tool_format = {wanted!r}, but the model's chat template writes {own.name} calls."
            raise UserError(cause, "Set it to auto.")
        if own:
            return own, True
        if wanted == "auto" and _MARK in self._render(*self._rows(question, [_PROBE_TOOL])):
            raise UserError(
                f"The model's chat template writes tool calls in none of our formats ({', '.join(FORMATS)}).",
                "Set model.tool_format to one of them. The tools are then described in the system prompt.",
            )
        return FORMATS["hermes" if wanted == "auto" else wanted], False

    def _survives(self, candidate: ToolFormat, native: bool) -> bool:
        question = f"{_MARK}?"
        rows, tools = self._rows(
            [ChatMessage("user", question), ChatMessage("assistant", "", (_PROBE_CALL,))], [_PROBE_TOOL]
        )
        with suppress(ValueError, UserError):
            rendered = self._render(rows, tools) if native else self._render(_without_tools(rows, tools, candidate), [])
            listing, _, reply = rendered.partition(question)
            return _PROBE_TOOL.name in listing and candidate.parsed(reply, [_PROBE_TOOL])[1] == [_PROBE_CALL]
        return False

    def _rendered(self, entries: Sequence[ChatMessage], tools: Sequence[Tool], open_reply: bool = True) -> str:
        rows, listed = self._rows(entries, tools)
        if (tools or any(each.calls or each.role == "tool" for each in entries)) and not self._tools[1]:
            rows, listed = _without_tools(rows, listed, self.tool_format), []
        return self._render(rows, listed, add_generation_prompt=open_reply)

    def _rows(self, entries: Sequence[ChatMessage], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        functions = [
            {"name": each.name, "description": each.description, "parameters": each.parameters} for each in tools
        ]
        listed = [{"type": "function", "function": each} for each in functions]
        return self._tokenizer.escape_special_tokens(list(map(_row, entries))), self._tokenizer.escape_special_tokens(
            listed
        )

    def _render(self, rows: list[Json], tools: list[Json], **variables: object) -> str:
        variables = {"add_generation_prompt": True} | self._variables | variables | ({"tools": tools} if tools else {})
        try:
            return self._template.render(messages=rows, **variables)
        except (jinja2.TemplateError, TypeError) as error:
            if len(rows) > 1 and (rows[0]["role"], rows[1]["role"]) == ("system", "user"):
                # Some templates have no system role.
                first = {"role": "user", "content": f"{rows[0]['content']}\n\n{rows[1]['content']}"}
                return self._render([first, *rows[2:]], tools, add_generation_prompt=variables["add_generation_prompt"])
            raise UserError(f"The model's chat template refuses the agent's messages: {error}") from error

    @cached_property
    def _opens_thinking(self) -> bool:
        return self._rendered([ChatMessage("user", ".")], ()).rstrip().endswith(_THINK)

    @cached_property
    def _shows_reasoning(self) -> bool:
        return _MARK in self._rendered([ChatMessage("user", "."), ChatMessage("assistant", ".", (), _MARK)], (), False)

    def _set_thinking(self, wanted: bool) -> None:
        on, off = (self._render([{"role": "user", "content": "."}], [], enable_thinking=each) for each in (True, False))
        if on == off and wanted != on.rstrip().endswith(_THINK):
            raise UserError(
                f"model.thinking = {str(wanted).lower()}, but the model's chat template has no such switch.",
                'Set it to "auto".',
            )
        self._variables["enable_thinking"] = wanted


def _row(entry: ChatMessage) -> Json:
    row: Json = {"role": entry.role, "content": entry.text}
    functions = [(call.id, {"name": call.name, "arguments": _mapping(call.arguments)}) for call in entry.calls]
    calls = [{"id": name, "type": "function", "function": function} for name, function in functions]
    extras = {"tool_calls": calls, "reasoning_content": entry.reasoning, "tool_call_id": entry.call_id}
    return row | {key: value for key, value in extras.items() if value}


def _mapping(arguments: Json | str) -> Json:
    try:
        found = DECODER.decode(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        found = None
    return found if isinstance(found, dict) and not too_deep(found) else {"arguments": str(arguments)}


def _without_tools(rows: list[Json], tools: list[Json], tool_format: ToolFormat) -> list[Json]:
    """The same conversation in plain text, with the roles taking turns."""
    if tools:
        at = int(rows[0]["role"] == "system")
        rows = [*rows[:at], {"role": "system", "content": tool_format.described(tools)}, *rows[at:]]
    plain: list[Json] = []
    for row in rows:
        calls = [tool_format.written(**call["function"]) for call in row.get("tool_calls", ())]
        role, text = row["role"], "\n".join(filter(None, [row["content"], *calls]))
        if role == "tool":
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        if plain and plain[-1]["role"] == role:
            plain[-1]["content"] += f"\n\n{text}"
        else:
            plain.append({"role": role, "content": text})
    return plain
