"""Loading a model's tokenizer and chat template, without the seconds that importing transformers takes."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from appliance.errors import UserError
from appliance.utils.files import read_text

_BASE_MODEL_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
FIX = "Set model.name to a complete Hugging Face model."


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a model's JSON file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        return dict(json.loads(read_text(path, "model file", limit_mib=256)))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object: {error}.", FIX) from error


def load_tokenizer(definition: dict[str, Any], folder: Path) -> Any:
    try:
        return Tokenizer.from_str(json.dumps(definition | {"truncation": None, "padding": None}))
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{folder / 'tokenizer.json'} does not load: {error}.", FIX) from error


def load_template(folder: Path, configured: str | list[dict[str, str]] | None) -> jinja2.Template:
    """Compile the folder's template file, or else the `configured` template, or else a plain one for base models."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    path = folder / "chat_template.jinja"
    if path.exists():
        configured = read_text(path, "chat template", limit_mib=1)
    elif isinstance(configured, list):
        configured = next((template["template"] for template in configured if template["name"] == "default"), None)
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
    # `generation` blocks only mark the assistant's text.
    source = re.sub(r"(\{%-?\s*)(end)?generation(?=\s*-?%\})", r"\1\2with", configured or _BASE_MODEL_TEMPLATE)
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise UserError(f"The chat template in {folder} does not load: {error}.", FIX) from error
