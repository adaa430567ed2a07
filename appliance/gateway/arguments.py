"""Giving a tool call's arguments the types that the tool's schema asks for."""

import json
import math
from typing import Any, NoReturn

from appliance.gateway.messages import Json

MAX_DEPTH = 64
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text} is not JSON")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse(text)


# Models write line breaks inside strings as they are.
DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse, parse_float=_finite)


def too_deep(value: object, depth: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not depth or any(
        too_deep(each, depth - 1) for each in (value.values() if isinstance(value, dict) else value)
    )


def typed(arguments: Json, schema: Json, from_text: bool) -> Json:
    """What does not fit is left as it is, for the tool to refuse. With `from_text`, each value is bare text."""
    properties = found if isinstance(found := schema.get("properties"), dict) else {}
    result = {}
    for name, value in arguments.items():
        kinds = _kinds(properties.get(name), schema, 8)
        if isinstance(value, str) and kinds and (from_text or "string" not in kinds):
            value = _read(value, kinds)
        elif isinstance(value, float) and value.is_integer() and "integer" in kinds and "number" not in kinds:
            value = int(value)
        # A null that the schema does not allow says that the argument is not given.
        if value is not None or "null" in kinds or not kinds:
            result[name] = value
    return result


def _read(text: str, kinds: set[str]) -> Any:
    word = text.strip()
    try:
        value = DECODER.decode(_PYTHON_WORDS.get(word, word)) if word else None
    except (ValueError, RecursionError):
        return text
    if value is None:
        return text if "string" in kinds and not (word and "null" in kinds) else None
    if "string" in kinds and not isinstance(value, dict | list):
        return text
    if isinstance(value, float) and value.is_integer() and "number" not in kinds:
        value = int(value)
    fits = _KINDS[type(value)] in kinds or (type(value) is int and "number" in kinds)
    return value if fits and not too_deep(value) else text


def _kinds(schema: object, root: Json, depth: int) -> set[str]:
    if not isinstance(schema, dict) or not depth:
        return set()
    named = schema.get("type")
    kinds = {each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)}
    if not kinds and isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        kinds = {_KINDS.get(type(each), "null") for each in values}
    others = [each for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for each in schema[key]]
    if isinstance(reference := schema.get("$ref"), str):
        target: object = root
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
        others = [target]
    # Few of a wide union are looked at deeply, so that a schema that refers to itself cannot take for ever.
    return kinds.union(*(_kinds(each, root, depth - 1 if len(others) < 3 else depth // 3) for each in others[:32]))
