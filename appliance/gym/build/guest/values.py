"""Writes a value as the Python code that makes it."""

import builtins
import datetime
import enum
import math
import sys
import time
from collections.abc import Mapping
from typing import Any

_NOW = time.time()
_THIS_YEAR = datetime.date.today().year
_LONGEST = 600


def written(value: object, scope: Mapping[str, object]) -> tuple[str, list[str]] | None:
    """An expression and the imports that it needs, or None. It may use the names of `scope`."""
    writer = _Writer(scope)
    try:
        code = writer.code(value)
    except Exception:
        return None
    return (code, sorted(writer.imports)) if len(code) <= _LONGEST else None


class _Writer:
    def __init__(self, scope: Mapping[str, object]) -> None:
        self._scope = scope
        self.imports: set[str] = set()

    def code(self, value: Any) -> str:
        kind = type(value)
        if _is_recent(value):
            raise ValueError("It may come from the clock, and then the example would hold only today.")
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or kind in (bool, int, float, complex, str, bytes, range):
            return repr(value)
        if kind is dict:
            return "{" + ", ".join(f"{self.code(key)}: {self.code(each)}" for key, each in value.items()) + "}"
        if kind in (list, tuple, set):
            items = "".join(f"{self.code(each)}, " for each in value)
            forms = {"list": f"[{items}]", "tuple": f"({items})", "set": f"{{{items}}}" if value else "set()"}
            return forms[kind.__name__]
        if isinstance(value, enum.Enum):
            return f"{self._name(kind)}.{value.name}"
        try:
            return self._name(value) if hasattr(value, "__qualname__") else self._from_repr(value)
        except Exception:
            return next(name for name, each in self._scope.items() if each is value)

    def _name(self, value: Any) -> str:
        """Of a class or a function."""
        name: str = value.__qualname__
        first = name.partition(".")[0]
        if first not in self._scope and getattr(builtins, name, None) is not value:
            getattr(sys.modules[value.__module__], first)
            self.imports.add(f"from {value.__module__} import {first}")
        if "<" in name:
            raise ValueError("It is local to a function.")
        return name

    def _from_repr(self, value: object) -> str:
        # freezegun's dates stand for the real ones.
        code = repr(value).replace("FakeDatetime(", "datetime.datetime(").replace("FakeDate(", "datetime.date(")
        first = code.partition("(")[0].partition(".")[0]
        is_module = first != type(value).__name__
        if eval(code, {first: sys.modules[first] if is_module else type(value)}) != value:
            raise ValueError("Its repr makes another value.")
        if is_module:
            self.imports.add(f"import {first}")
        else:
            self._name(type(value))
        return code


def _is_recent(value: object) -> bool:
    if isinstance(value, datetime.date):
        return abs(value.year - _THIS_YEAR) <= 1
    return isinstance(value, int | float) and _NOW - 1e6 < value < _NOW + 1e6
