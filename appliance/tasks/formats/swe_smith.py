"""Rows of SWE-smith. A repository has one image, and the row's patch puts the bug into it."""

import re
import shlex
from functools import lru_cache
from pathlib import Path

from appliance.records import Dialect, Task
from appliance.tasks.formats.columns import OtherLanguage, TestIds, checked_image, required, text
from appliance.tasks.formats.shell import CONDA, FROM_SOURCE, REBUILD, TESTBED, script, with_arguments, written_files
from appliance.tasks.rows import Row

_OPTIONS = "--disable-warnings --color=no --tb=no --verbose"
_PYTEST = {
    "jax-ml/jax": f"pytest {_OPTIONS} -n auto",
    "mido/mido": f"pytest {_OPTIONS} -rs -c /dev/null",
    "paramiko/paramiko": "pytest -rA --color=no --disable-warnings",
    "pydantic/pydantic": f"/root/.local/bin/uv run pytest {_OPTIONS}",
    "python/mypy": "pytest --color=no -rA",
}
_UNITTEST = {
    "tornadoweb/tornado": "python -m tornado.test --verbose",
    "un33k/python-slugify": "python test.py --verbose",
}
_ACTIVATE = {
    "davidhalter/parso": script(CONDA, FROM_SOURCE),
    "pudo/dataset": script(CONDA, FROM_SOURCE),
    "pydantic/pydantic": "export PATH=/testbed/.venv/bin:/root/.local/bin:$PATH UV_NO_SYNC=1 UV_OFFLINE=1",
}
_REPO = re.compile(r"(?:[^/]*/)?(.+?)__(.+)\.[0-9a-f]{8}")
_PYTHON = (".py", ".pyi", ".pyx")
# A doctest's file is a module of the package, which has to stay.
_TEST_FILE = re.compile(r"(?:^|/)(?:(?:unit_?)?tests?/|specs?/|test_?[^/]*\.py$)|_tests?\.py$", re.IGNORECASE)
# pytest compiles a -k expression recursively.
_MOST_CASES = 200


def swe_smith_task(row: Row, ids: TestIds, file: Path) -> Task:
    task_id, patch = required(row, "instance_id"), required(row, "patch")
    named = _REPO.match(text(row, "repo")) or _REPO.match(task_id)
    repo = f"{named[1]}/{named[2]}" if named else text(row, "repo")
    key, patched = repo.lower(), written_files(patch)
    fail_to_pass, pass_to_pass = ids.of(row)
    failing = ids.files(fail_to_pass)
    files = failing | ids.files(pass_to_pass)
    if not any(path.endswith(_PYTHON) for path in patched) or not (key in _UNITTEST or any(files)):
        raise OtherLanguage()
    command = _UNITTEST.get(key) or _pytest(key, files)
    return Task(
        id=task_id,
        problem=required(row, "problem_statement"),
        fail_to_pass=fail_to_pass,
        pass_to_pass=pass_to_pass,
        test_command=command + _mypy_cases(fail_to_pass + pass_to_pass) if key == "python/mypy" else command,
        image=_image(text(row, "image", "image_name")),
        file=file,
        format="swe-smith",
        repo=repo,
        workdir=TESTBED,
        activate=_ACTIVATE.get(key, CONDA),
        setup_patch=patch,
        hidden_paths=tuple(sorted(_holders(key, fail_to_pass, failing).difference(patched))),
        rebuild_command=REBUILD if key == "pandas-dev/pandas" else "",
        dialect=Dialect.DJANGO if key in _UNITTEST else Dialect.PYTEST,
    )


def _image(name: str) -> str:
    if name and "/" not in name:
        name = f"swebench/{name.lower().replace('__', '_1776_')}"
    return checked_image(name)


def _in_repository(path: str) -> str:
    """Empty if the path leaves it. mido's begin with ../dev/, since its configuration is /dev/null."""
    path = path.removeprefix("../dev/")
    return "" if path.startswith("/") or ".." in path.split("/") else path


@lru_cache(1024)
def _pytest(repo: str, files: frozenset[str]) -> str:
    """Only the listed tests' files, so that a broken script that the agent left cannot stop the collection."""
    return with_arguments(_PYTEST.get(repo, f"pytest {_OPTIONS}"), sorted(filter(None, map(_in_repository, files))))


def _mypy_cases(tests: tuple[str, ...]) -> str:
    """One of mypy's test files collects thousands of cases."""
    cases = dict.fromkeys(test.partition("[")[0].rpartition("::")[2] for test in tests)
    return f" -k {shlex.quote(' or '.join(cases))}" if len(cases) <= _MOST_CASES else ""


def _holders(repo: str, tests: tuple[str, ...], files: frozenset[str]) -> set[str]:
    """The files that would give the failing tests away."""
    if repo == "un33k/python-slugify":
        return {"test.py"}
    if repo == "tornadoweb/tornado":
        return {f"tornado/test/{name}.py" for name in re.findall(r"\(tornado\.test\.(\w+)\.", " ".join(tests))}
    holders = {path for path in map(_in_repository, files) if _TEST_FILE.search(path)}
    if repo == "python/mypy":
        holders |= {f"test-data/unit/{name}" for name in re.findall(r"::([\w-]+\.test)::", " ".join(tests))}
    return holders
