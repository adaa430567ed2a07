"""Loads a class by its short name or by its import path."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from appliance.errors import UserError
from appliance.utils.text import did_you_mean, one_line


def load_plugin(key: str, name: str, built_in: Mapping[str, str]) -> Any:
    """Load the object that `name` stands for: one of `built_in`, `package.module:Class` or `file.py:Class`.

    `key` is the recipe key that gave the name, for error messages.
    """
    source, _, attribute = built_in.get(name, name).rpartition(":")
    if not source:
        raise UserError(
            f"{key} = {one_line(name)!r} is unknown.{did_you_mean(name, built_in)}",
            f"Use one of {', '.join(built_in)}, or name your own class as package.module:Class or file.py:Class.",
        )
    try:
        module = _import_file(source) if source.endswith(".py") else importlib.import_module(source)
        return getattr(module, attribute)
    except Exception as error:
        if name in built_in:
            raise
        raise UserError(
            f"{key} = {one_line(name)!r} does not load: {type(error).__name__}: {error}",
            "Check the path and the name of the class.",
        ) from error


@cache
def _import_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_appliance_plugin_{Path(path).stem}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
