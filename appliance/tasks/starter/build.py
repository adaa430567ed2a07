"""Builds the shipped task sets: each is an ordinary task file, with one small repository for each bug.

In `starter` a repository is the one faulty function. In `starter-tools` the function lies somewhere in a package of
several modules, so an agent needs its tools to find it.
"""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import orjson

from appliance.recipe.loading import SHIPPED_TASKS, STARTER_TASKS, STARTER_TOOLS_TASKS
from appliance.tasks.starter.generator import (
    LIMITED_PYTHON,
    MAX_RESULT_CHARACTERS,
    StarterFunction,
    StarterTask,
    case_pairs,
    generate_tasks,
    read_functions,
)
from appliance.utils.files import new_folder
from appliance.utils.locks import file_lock
from appliance.utils.paths import home, shipped_path

_PACKAGES = ("app", "lib", "kit", "shop", "calc", "demo", "box", "lab")
_MODULES = ("base", "common", "core", "extra", "helpers", "main", "misc", "ops", "parts", "shared", "tools", "utils")
"""The names of a package's modules. None of them says what its module holds."""
_MODULES_PER_PACKAGE = (3, 4)
_FUNCTIONS_PER_MODULE = (2, 3)

_VISIBLE_TEST = """from solution import {name}

for call, expected in {cases!r}:
    try:
        result = eval(call)
    except Exception as error:
        raise SystemExit(f"{{call}} raises {{type(error).__name__}}, but should return {{expected!r}}.")
    if result != expected:
        raise SystemExit(f"{{call}} returns {{repr(result)[:{longest}]}}, but should return {{expected!r}}.")
"""

_PACKAGE_CHECK = """import resource, signal


def too_slow(*_):
    raise TimeoutError


signal.signal(signal.SIGVTALRM, too_slow)
signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
resource.setrlimit(resource.RLIMIT_AS, (1 << 28, 1 << 28))
try:
    import {package}
except Exception as error:
    raise SystemExit(f"{{type(error).__name__}}: {{error}}")

for call, expected in {cases!r}:
    try:
        result = eval(call, vars({package}))
    except Exception as error:
        raise SystemExit(f"{{call}} raises {{type(error).__name__}}, but should return {{expected!r}}.")
    if result != expected:
        raise SystemExit(f"{{call}} returns {{repr(result)[:{longest}]}}, but should return {{expected!r}}.")
print("OK")
"""


def task_file(source: str) -> Path:
    """Return the file behind a task source. That of a shipped task set is built on first use."""
    if source not in SHIPPED_TASKS:
        return Path(source)
    cached = home() / "cache" / f"{source}-{_inputs_digest()}"
    with file_lock(cached.with_suffix(".lock"), "another process to build the starter tasks"):
        if not cached.is_dir():
            with new_folder(cached) as folder:
                write_repos = _write_starter_repos if source == STARTER_TASKS else _write_tools_repos
                lines = [orjson.dumps(row) + b"\n" for row in write_repos(folder / "repos")]
                (folder / "tasks.jsonl").write_bytes(b"".join(lines))
    return cached / "tasks.jsonl"


def starter_functions() -> Iterator[StarterFunction]:
    """Yield the correct functions of the task set `starter`."""
    return read_functions(shipped_path("recipes") / STARTER_TASKS)


def _inputs_digest() -> str:
    """Return a digest of all that the tasks are made from: the shipped functions, and the code of this package."""
    function_files = sorted(shipped_path("recipes").glob("starter*/*/*.py"))
    code_files = sorted(Path(__file__).parent.glob("*.py"))
    content = b"".join(path.read_bytes() for path in function_files + code_files)
    return hashlib.sha256(content).hexdigest()[:16]


def _write_starter_repos(repos: Path) -> Iterator[dict[str, object]]:
    """Write the repository of each task of `starter`, and yield its row."""
    for function in starter_functions():
        for task in generate_tasks(function):
            visible_test = _VISIBLE_TEST.format(
                name=function.name, longest=MAX_RESULT_CHARACTERS, cases=case_pairs(task.visible)
            )
            _write_files(repos / task.id, {"solution.py": task.bug.source, "test_visible.py": visible_test})
            row = task.row("solution.py", buggy_file=task.bug.source, fixed_file=function.source)
            yield row | {"visible_test_command": f"{LIMITED_PYTHON} test_visible.py"}


def _write_tools_repos(repos: Path) -> Iterator[dict[str, object]]:
    """Write the repository of each task of `starter-tools`, and yield its row.

    The other functions of a package are all training ones, so that no held-out function leaks.
    """
    all_functions = [*starter_functions(), *read_functions(shipped_path("recipes") / STARTER_TOOLS_TASKS)]
    for function in all_functions:
        fillers = [other for other in all_functions if other.split == "train" and other.family != function.family]
        for task in generate_tasks(function):
            yield _write_package_repo(task, fillers, repos / task.id)


def _write_package_repo(task: StarterTask, fillers: Sequence[StarterFunction], repo: Path) -> dict[str, object]:
    """Write a package that has the faulty function among some of `fillers`, and return the task's row."""
    random = Random(task.id)
    package = random.choice(_PACKAGES)
    unused = random.sample(fillers, len(fillers))
    names = random.sample(_MODULES, random.choice(_MODULES_PER_PACKAGE))
    modules = {name: [unused.pop().source for _ in range(random.choice(_FUNCTIONS_PER_MODULE))] for name in names}
    faulty_module = modules[names[0]]
    position = random.randrange(len(faulty_module))
    faulty_module[position] = task.function.source
    fixed_file = _module_text(faulty_module)
    faulty_module[position] = task.bug.source

    files = {f"{package}/{name}.py": _module_text(sources) for name, sources in modules.items()}
    files[f"{package}/__init__.py"] = "".join(f"from .{name} import *\n" for name in sorted(modules))
    files["check.py"] = _PACKAGE_CHECK.format(
        package=package, longest=MAX_RESULT_CHARACTERS, cases=case_pairs(task.visible)
    )
    _write_files(repo, files)
    row = task.row(f"{package}/{names[0]}.py", buggy_file=_module_text(faulty_module), fixed_file=fixed_file)
    return row | {"visible_test_command": "python check.py"}


def _module_text(function_sources: Sequence[str]) -> str:
    return "\n\n".join(function_sources)


def _write_files(repo: Path, files: dict[str, str]) -> None:
    for path, text in files.items():
        (repo / path).parent.mkdir(parents=True, exist_ok=True)
        (repo / path).write_text(text, encoding="utf-8")
