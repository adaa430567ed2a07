"""Which files decide how tests are collected, run and reported, by their names and contents alone."""

import itertools
import re
import sys
import tomllib
from collections.abc import Callable, Iterator

_FILES = {"pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "tox.toml", ".coveragerc", "uv.toml"}
_MODULES = {"conftest", "sitecustomize", "usercustomize", "runtests", "run_tests", "noxfile", "__pycache__"}
_FOLDERS = {"site-packages", "dist-packages", ".venv", ".tox", ".git"}
_ENDINGS = (".pyc", ".pyo", ".egg-link", ".egg-info", ".dist-info", ".egg")
_RUNNERS = {"bin/test", "sympy/utilities/runtests.py", "sympy/utilities/pytest.py"}
_TOOLS = {
    *sys.stdlib_module_names,
    *("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments", "tomli", "exceptiongroup", "attr"),
    *("tox", "nose", "xdist", "execnet", "coverage", "mock", "hypothesis", "appliance_witness"),
} - {"test"}
_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|tests?\.py")
_TEST_FOLDER = re.compile(r"(?i)_?(unit[-_]?)?test(s|ing|[-_]?(suite|data|cases|files|utils|helpers)s?)?")
_PLAIN_TEST_FOLDER = re.compile(r"(?i)tests?")
_HOLDS_TESTS = re.compile(r"(?i)(?<![a-z])(unit)?test|tests$|^specs?$|^checks?$")
# Files that hold the test runner's settings beside others.
_SECTIONS = {
    "setup.cfg": re.compile(r"\[\s*(tool:pytest|pytest|tox|testenv|coverage:)"),
    "pyproject.toml": re.compile(r"\s*\[+\s*tool\.(pytest|tox|coverage)\b"),
}


def is_setup(path: str) -> bool:
    names = path.split("/")
    return (
        path in _RUNNERS
        or names[-1] in _FILES
        # PyTorch's weights have this ending too, and Python reads it only in its own folders.
        or (path.endswith(".pth") and len(names) == 1)
        or any(name in _FOLDERS or name.endswith(_ENDINGS) or name.partition(".")[0] in _MODULES for name in names)
    )


def is_mixed(path: str) -> bool:
    return path.rpartition("/")[2] in _SECTIONS


def named_as_test(path: str) -> bool:
    return bool(_TEST_FILE.fullmatch(path.rpartition("/")[2]))


def folders_named_for_tests(path: str, wide: bool) -> set[str]:
    return _folders(path, (_TEST_FOLDER if wide else _PLAIN_TEST_FOLDER).fullmatch)


def folders_of_official_test(path: str) -> set[str]:
    """Where a test is known to lie, a hint in the name is enough."""
    return _folders(path.rpartition("/")[0], _HOLDS_TESTS.search)


def _folders(path: str, fits: Callable[[str], object]) -> set[str]:
    names = path.split("/")
    return {"/".join(names[:depth]) for depth, name in enumerate(names, 1) if fits(name)}


def scripts_of(command: str) -> set[str]:
    """The files that a command runs as programs, and not those that it only hands to one."""
    found = set()
    for part in re.split(r"[;&|()\n]", command):
        words = [word.strip("'\"") for word in part.split() if not re.match(r"\w+=|(env|exec|time)$", word)]
        if words and re.fullmatch(r"(.*/)?(python[\d.]*|bash|sh|source|\.)", words[0]):
            words = list(itertools.dropwhile(lambda word: word[:1] == "-" and word not in ("-m", "-c"), words[1:]))
        found |= {"Makefile" if word == "make" else word.removeprefix("./") for word in words[:1]}
    return found


def shadows(path: str) -> bool:
    """Whether a new file at `path` would be imported in the place of a test tool or of a standard module."""
    names = path.split("/")
    top = names[:2] if names[0] in ("src", "lib") and names[1:] else names[:1]
    module = top[-1].partition(".")[0]
    importable = "." not in top[-1] or top[-1].endswith((".py", ".so"))
    if not importable or not (module in _TOOLS or module.startswith(("pytest_", "appliance_witness_"))):
        return False
    # A folder without __init__.py loses to the real module.
    return len(names) == len(top) or names[len(top)].startswith("__init__.")


def runner_settings(path: str, data: bytes) -> object:
    """The test runner's part of a mixed file."""
    if not path.endswith(".toml"):
        return [line for line, wanted in _lines(path, data) if wanted and line.strip()]
    try:
        tool = tomllib.loads(data.decode("utf-8-sig")).get("tool", {})
        return [tool.get(name) for name in ("pytest", "tox", "coverage")]
    except (ValueError, AttributeError, RecursionError):
        return data


def with_runner_settings(path: str, data: bytes, official: bytes) -> bytes:
    """`data` with the test runner's part taken from `official`; or all of `official`, if that cannot be done."""
    lines = [line for line, wanted in _lines(path, data) if not wanted]
    lines += [line for line, wanted in _lines(path, official) if wanted]
    spliced = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
    return spliced if runner_settings(path, spliced) == runner_settings(path, official) else official


def _lines(path: str, data: bytes) -> Iterator[tuple[str, bool]]:
    section, wanted = _SECTIONS[path.rpartition("/")[2]], False
    for line in data.decode("utf-8-sig", errors="surrogateescape").splitlines():
        if line.startswith("[") or section.match(line):
            # The reader of .cfg files takes "[x" without its bracket for a key, and stays in the section.
            wanted = bool(section.match(line)) or (wanted and not re.split("[#;]", line)[0].rstrip().endswith("]"))
        yield line, wanted
