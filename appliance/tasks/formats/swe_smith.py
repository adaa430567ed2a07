"""Reading rows of SWE-smith. A repository has one image, and the row's patch puts the bug into it."""

import re
import shlex
from functools import lru_cache
from pathlib import Path

from appliance.records import Dialect, Task
from appliance.tasks.formats.columns import OtherLanguage, TestIdReader, check_image, required_text, text
from appliance.tasks.formats.shell import CONDA, FROM_SOURCE, REBUILD, TESTBED, script, with_arguments, written_files
from appliance.tasks.rows import Row

_OPTIONS = "--disable-warnings --color=no --tb=no --verbose"
_PYTEST_COMMANDS = {
    "jax-ml/jax": f"pytest {_OPTIONS} -n auto",
    "mido/mido": f"pytest {_OPTIONS} -rs -c /dev/null",
    "paramiko/paramiko": "pytest -rA --color=no --disable-warnings",
    "pydantic/pydantic": f"/root/.local/bin/uv run pytest {_OPTIONS}",
    "python/mypy": "pytest --color=no -rA",
}
_UNITTEST_COMMANDS = {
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
_MAX_CASES = 200


def swe_smith_task(row: Row, ids: TestIdReader, file: Path) -> Task:
    task_id = required_text(row, "instance_id")
    patch = required_text(row, "patch")
    named = _REPO.match(text(row, "repo")) or _REPO.match(task_id)
    repo = f"{named[1]}/{named[2]}" if named else text(row, "repo")
    key = repo.lower()
    patched = written_files(patch)
    fail_to_pass, pass_to_pass = ids.read_lists(row)
    failing_files = ids.files(fail_to_pass)
    files = failing_files | ids.files(pass_to_pass)
    if not any(path.endswith(_PYTHON) for path in patched) or not (key in _UNITTEST_COMMANDS or any(files)):
        raise OtherLanguage()
    command = _UNITTEST_COMMANDS.get(key) or _pytest_command(key, files)
    if key == "python/mypy":
        command += _mypy_selection(fail_to_pass + pass_to_pass)
    return Task(
        id=task_id,
        problem=required_text(row, "problem_statement"),
        fail_to_pass=fail_to_pass,
        pass_to_pass=pass_to_pass,
        test_command=command,
        image=_image(text(row, "image", "image_name")),
        file=file,
        format="swe-smith",
        repo=repo,
        workdir=TESTBED,
        activate=_ACTIVATE.get(key, CONDA),
        setup_patch=patch,
        hidden_paths=tuple(sorted(_files_to_hide(key, fail_to_pass, failing_files).difference(patched))),
        rebuild_command=REBUILD if key == "pandas-dev/pandas" else "",
        dialect=Dialect.DJANGO if key in _UNITTEST_COMMANDS else Dialect.PYTEST,
    )


def _image(name: str) -> str:
    if name and "/" not in name:
        name = f"swebench/{name.lower().replace('__', '_1776_')}"
    return check_image(name)


def _in_repository(path: str) -> str:
    """Return the path within the repository, or "" if it leads outside.

    mido's paths begin with ../dev/, since its configuration is /dev/null.
    """
    path = path.removeprefix("../dev/")
    return "" if path.startswith("/") or ".." in path.split("/") else path


@lru_cache(1024)
def _pytest_command(repo: str, files: frozenset[str]) -> str:
    """Return a command for just these files, so that a broken script of the agent's cannot stop the collection."""
    return with_arguments(
        _PYTEST_COMMANDS.get(repo, f"pytest {_OPTIONS}"), sorted(filter(None, map(_in_repository, files)))
    )


def _mypy_selection(tests: tuple[str, ...]) -> str:
    """Return an option that selects the listed cases, since one of mypy's test files collects thousands."""
    cases = dict.fromkeys(test.partition("[")[0].rpartition("::")[2] for test in tests)
    return f" -k {shlex.quote(' or '.join(cases))}" if len(cases) <= _MAX_CASES else ""


def _files_to_hide(repo: str, tests: tuple[str, ...], files: frozenset[str]) -> set[str]:
    """Return the files that would give the failing tests away."""
    if repo == "un33k/python-slugify":
        return {"test.py"}
    if repo == "tornadoweb/tornado":
        return {f"tornado/test/{name}.py" for name in re.findall(r"\(tornado\.test\.(\w+)\.", " ".join(tests))}
    hidden = {path for path in map(_in_repository, files) if _TEST_FILE.search(path)}
    if repo == "python/mypy":
        hidden |= {f"test-data/unit/{name}" for name in re.findall(r"::([\w-]+\.test)::", " ".join(tests))}
    return hidden
