"""A small project with a history, for building gyms from."""

import json
import re
import subprocess
from pathlib import Path

SHAPES = '''"""Measures."""


def area(width, height):
    if width < 0 or height < 0:
        raise ValueError("negative")
    return width * height


def _clamp(value, limit):
    return min(value, limit)


def fit(widths, limit):
    """The widths that are not zero, cut to the limit.

    >>> fit([9], 5)
    [5]
    """
    return [_clamp(width, limit) for width in widths if width]


def untested(x):
    return x + 1
'''
TESTS = """import pytest

from shapes import area, fit


def test_area():
    assert area(2, 3) == 6
    assert area(0, 3) == 0


def test_negative():
    with pytest.raises(ValueError):
        area(-1, 3)


class TestFit:
    @pytest.mark.parametrize("limit", [4, 5])
    def test_fit(self, limit):
        widths = [1, 0, 9]
        assert fit(widths, limit) == [1, limit]
"""
PYPROJECT = '[project]\nname = "shapes"\nversion = "1"\n\n[tool.pytest.ini_options]\naddopts = "-x --doctest-modules"\n'


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def commit(folder, files):
    write(folder, files)
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Work"]):
        subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@t", *words], cwd=folder, check=True)
    return folder


def flat(folder, **files):
    return write(folder / "project", {"shapes.py": SHAPES, "test_shapes.py": TESTS} | files)


def with_history(folder):
    """A `src` layout. Its second commit is a real fix, and its third only adds a test that passed anyway."""
    source, tests = "src/shapes/__init__.py", "tests/test_shapes.py"
    old = SHAPES.replace('    if width < 0 or height < 0:\n        raise ValueError("negative")\n', "")
    first = TESTS[: TESTS.index("def test_negative")]
    commit(folder := folder / "my project", {"pyproject.toml": PYPROJECT, source: old, tests: first, "OLD": "x\n"})
    # With one check alone, answering the example would score.
    checks = TESTS.replace("(-1, 3)\n", "(-1, 3)\n    with pytest.raises(ValueError):\n        area(3, -2)\n")
    commit(folder, {source: SHAPES.replace("x + 1", "1 + x"), tests: checks[: checks.index("class")]})
    (folder / "OLD").unlink()
    return commit(folder, {source: SHAPES, tests: checks, "NEWS": "Negative sizes are refused.\n"})


def rows_of(gym):
    return [json.loads(line) for line in Path(gym["task_file"]).read_text().splitlines()]


def example_in(statement):
    return re.search(r"(?s)```python\n(.*?)\n```", statement)[1]


def state_of(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}
