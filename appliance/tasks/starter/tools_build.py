"""Builds the tasks of `starter-tools`: each bug lies somewhere in a package of several modules and functions."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

from appliance.recipe.loading import STARTER_TASKS, STARTER_TOOLS_TASKS
from appliance.tasks.starter.puzzles import LONGEST_SHOWN, Function, Puzzle, functions_in, listed, puzzles
from appliance.utils.paths import shipped

_PACKAGES = ("app", "lib", "kit", "shop", "calc", "demo", "box", "lab")
_MODULES = ("base", "common", "core", "extra", "helpers", "main", "misc", "ops", "parts", "shared", "tools", "utils")
"""No name says what a module holds."""
_MODULE_COUNTS, _FUNCTION_COUNTS = (3, 4), (2, 3)

_CHECK = """import resource, signal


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


def rows(folder: Path) -> Iterator[dict[str, object]]:
    """Writes each task's repository under `folder`. Its other functions are training ones, so none held out leaks."""
    sources = (STARTER_TASKS, STARTER_TOOLS_TASKS)
    functions = [each for source in sources for each in functions_in(shipped("recipes") / source)]
    for function in functions:
        others = [each for each in functions if each.split == "train" and each.family != function.family]
        for puzzle in puzzles(function):
            yield _task(puzzle, others, folder / "repos" / puzzle.id)


def _task(puzzle: Puzzle, others: Sequence[Function], repo: Path) -> dict[str, object]:
    random = Random(puzzle.id)
    package = random.choice(_PACKAGES)
    spare = random.sample(others, len(others))
    names = random.sample(_MODULES, random.choice(_MODULE_COUNTS))
    modules = {name: [spare.pop().source for _ in range(random.choice(_FUNCTION_COUNTS))] for name in names}
    faulty = modules[names[0]]
    place = random.randrange(len(faulty))
    faulty[place] = puzzle.function.source
    right_file = _joined(faulty)
    faulty[place] = puzzle.bug.source

    (repo / package).mkdir(parents=True)
    files = {f"{package}/{name}.py": _joined(sources) for name, sources in modules.items()}
    files[f"{package}/__init__.py"] = "".join(f"from .{name} import *\n" for name in sorted(modules))
    files["check.py"] = _CHECK.format(package=package, longest=LONGEST_SHOWN, cases=listed(puzzle.visible))
    for path, text in files.items():
        (repo / path).write_text(text, encoding="utf-8")
    row = puzzle.row(f"{package}/{names[0]}.py", _joined(faulty), right_file)
    return row | {"visible_test_command": "python check.py"}


def _joined(sources: Sequence[str]) -> str:
    return "\n\n".join(sources)
