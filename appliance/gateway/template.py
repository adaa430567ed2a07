"""A model's own tokenizer and chat template, without the seconds that importing transformers takes."""

import json
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from appliance.errors import UserError
from appliance.files import read_text
from appliance.records import Message

_FOR_BASE_MODELS = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_FIX = "Set model.name to a complete Hugging Face model."


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise UserError(f"The model in {folder} has no tokenizer.json.", _FIX)
        self._definition = _json(folder / "tokenizer.json")
        self._tokenizer = _tokenizer(self._definition, folder)
        settings = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
        self._names = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, dict | str)
        }
        self._template = _compiled(folder, settings.get("chat_template"))
        added = self._tokenizer.get_added_tokens_decoder()
        self._control = {each.content: key for key, each in added.items() if each.special or each.content[0] == "<"}
        longest_first = sorted(self._control, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._marker = secrets.token_hex(12)
        self.stop_ids = self._stop_ids(folder)

    def opening(self, messages: Sequence[Message], prefill: str) -> list[int]:
        return self._encoded(self._rendered(messages) + self._disarmed(prefill))

    def continuation(self, last_sampled: int, messages: Sequence[Message], prefill: str) -> list[int]:
        """The tokens that close the model's last reply, add `messages`, and open the next reply."""
        reply = f"{self._marker}reply"
        rendered = self._rendered([Message("user", "."), Message("assistant", reply), *messages])
        if reply not in rendered:
            raise UserError("The model's chat template leaves out earlier replies.", "Set agent.max_turns = 1.")
        tokens = self._encoded(rendered.partition(reply)[2] + self._disarmed(prefill))
        return tokens[1:] if last_sampled in self.stop_ids and tokens[:1] == [last_sampled] else tokens

    def text(self, before: Sequence[int], sampled: Sequence[int]) -> str:
        """Decoded after some context, since some tokenizers drop the leading space of the first token."""
        context, shown = list(before[-4:]), [token for token in sampled if token not in self.stop_ids]
        start = len(self._tokenizer.decode(context, skip_special_tokens=False))
        return str(self._tokenizer.decode(context + shown, skip_special_tokens=False)[start:])

    def _rendered(self, messages: Sequence[Message]) -> str:
        rows = [{"role": each.role, "content": self._disarmed(each.content)} for each in messages]
        try:
            return self._template.render(messages=rows, add_generation_prompt=True, **self._names)
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template refuses the agent's messages: {error}") from error

    def _disarmed(self, text: str) -> str:
        """Break up control-token strings, so that outside text cannot end a turn or open one."""
        text = text.encode(errors="replace").decode()
        return self._control_pattern.sub(lambda match: match[0][0] + self._marker + match[0][1:], text)

    def _encoded(self, text: str) -> list[int]:
        if self._marker not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        tokens = []
        for piece in self._control_pattern.split(text):
            if piece in self._control:
                tokens.append(self._control[piece])
            else:
                tokens += self._plain.encode(piece.replace(self._marker, ""), add_special_tokens=False).ids
        return tokens

    @cached_property
    def _plain(self) -> Any:
        return Tokenizer.from_str(json.dumps(self._definition | {"added_tokens": [], "truncation": None}))

    def _stop_ids(self, folder: Path) -> list[int]:
        found = [self._tokenizer.token_to_id(self._names.get("eos_token", ""))]
        for name in ("generation_config.json", "config.json"):
            listed = _json(folder / name).get("eos_token_id")
            found += listed if isinstance(listed, list) else [listed]
        return sorted({each for each in found if isinstance(each, int)})


def _json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return dict(json.loads(read_text(path, "model file", limit_mib=256)))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object: {error}.", _FIX) from error


def _tokenizer(definition: dict[str, Any], folder: Path) -> Any:
    try:
        return Tokenizer.from_str(json.dumps(definition | {"truncation": None, "padding": None}))
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{folder / 'tokenizer.json'} does not load: {error}.", _FIX) from error


def _compiled(folder: Path, configured: str | list[dict[str, str]] | None) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    if (path := folder / "chat_template.jinja").exists():
        configured = read_text(path, "chat template", limit_mib=1)
    elif isinstance(configured, list):
        configured = next((each["template"] for each in configured if each["name"] == "default"), None)
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
    # `generation` blocks only mark the assistant's text.
    source = re.sub(r"(\{%-?\s*)(end)?generation(?=\s*-?%\})", r"\1\2with", configured or _FOR_BASE_MODELS)
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise UserError(f"The chat template in {folder} does not load: {error}.", _FIX) from error
