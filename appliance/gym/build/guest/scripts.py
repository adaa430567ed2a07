"""Runs a script as `python -c` would, and says how it fails."""

import ast
import re
import signal
import sys
import traceback
from dataclasses import asdict, dataclass, field
from types import ModuleType
from typing import Any

from . import inputs
from .forking import Checkout
from .values import written

_SECONDS, _CPU_SECONDS = 20, 3
_ADDRESS = re.compile(r" (at 0x|id=')[0-9a-f]{6,}'?")


@dataclass(frozen=True)
class Result:
    error: str = ""
    """The end of the traceback. Empty if the script passes."""
    line: int = 0
    compared: list[str] = field(default_factory=list)
    """The two sides of the comparison whose `assert` failed."""
    values: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    """The script's variables when it failed, as code and imports."""
    calls: list[str] = field(default_factory=list)
    """The fingerprints of the calls that this version of the project records."""


def run_script(checkout: Checkout, version: str, script: str) -> Result | None:
    """None if it hangs or crashes."""
    found = checkout.run(version, lambda: asdict(_executed(script)), _SECONDS)
    return Result(**found) if found else None


def _executed(script: str) -> Result:
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    sides: list[object] = []

    def noted(value: object) -> object:
        sides[:] = [*sides[-1:], value]
        return value

    tree = ast.parse(script)
    comparisons = _note_comparisons(tree)
    main = sys.modules["__main__"] = ModuleType("__main__")
    scope: dict[str, Any] = vars(main)
    scope["_noted"] = noted
    code = compile(tree, "<string>", "exec")
    try:
        exec(code, scope)
    except BaseException as error:
        calls = sorted(inputs.RECORDED)
        frames = traceback.extract_tb(error.__traceback__)[1:]
        in_comparison = frames[-1].filename == "<string>" and frames[-1].lineno in comparisons
        compared = [_shown(each) for each in sides] if in_comparison and type(error) is AssertionError else []
        values = {name: written(value, {}) for name, value in list(scope.items()) if not name.startswith("__")}
        return Result(
            error=_ADDRESS.sub("", "".join(traceback.format_exception_only(error)).strip()),
            line=frames[0].lineno or 0,
            compared=compared,
            values={name: code for name, code in values.items() if code},
            calls=calls,
        )
    return Result(calls=sorted(inputs.RECORDED))


def _note_comparisons(tree: ast.Module) -> set[int]:
    """Wrap both sides of each `assert a == b` in a call that notes them. Returns the lines of those."""
    lines = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Compare) and len(node.test.ops) == 1:
            test = node.test
            test.left = ast.Call(ast.Name("_noted", ast.Load()), [test.left], [])
            test.comparators = [ast.Call(ast.Name("_noted", ast.Load()), test.comparators, [])]
            lines.add(node.lineno)
    ast.fix_missing_locations(tree)
    return lines


def _shown(value: object) -> str:
    try:
        return _ADDRESS.sub("", repr(value))
    except Exception:
        return f"<{type(value).__name__}>"
