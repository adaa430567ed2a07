"""Recognising tests, and the files that decide how tests are run, by their names and contents alone.

What belongs to one test runner comes from its `ScreeningRules`. This file adds what belongs to Python itself, and to
tools such as tox and coverage that work with any runner.
"""

import itertools
import re
import sys
import tomllib
from collections.abc import Callable, Iterator

from appliance.grading.runners.registry import screening_rules

_FILE_NAMES = {"tox.ini", "tox.toml", ".coveragerc", "uv.toml"}
_STEMS = {"sitecustomize", "usercustomize", "noxfile", "__pycache__"}
_FOLDERS = {"site-packages", "dist-packages", ".venv", ".tox", ".git"}
_ENDINGS = (".pyc", ".pyo", ".egg-link", ".egg-info", ".dist-info", ".egg")
_IMPORTS = (sys.stdlib_module_names - {"test"}) | {"tox", "nose", "coverage", "mock", "hypothesis", "appliance_witness"}
_IMPORT_PREFIXES = ("appliance_witness_",)
_SETUP_CFG_SECTIONS = ("tox", "testenv", "coverage:")
_PYPROJECT_TOOLS = ("tox", "coverage")

_TEST_FOLDER = re.compile(r"(?i)tests?")
_WIDE_TEST_FOLDER = re.compile(r"(?i)_?(unit[-_]?)?test(s|ing|[-_]?(suite|data|cases|files|utils|helpers)s?)?")
_HINTS_AT_TESTS = re.compile(r"(?i)(?<![a-z])(unit)?test|tests$|^specs?$|^checks?$")
_COMMAND_PREFIX = re.compile(r"\w+=|(env|exec|time)$")
_INTERPRETER = re.compile(r"(.*/)?(python[\d.]*|bash|sh|source|\.)")


def is_setup(path: str) -> bool:
    """Return whether a file decides how tests are collected, run or reported."""
    rules = screening_rules()
    names = path.split("/")
    if path in rules.paths or names[-1] in _FILE_NAMES or names[-1] in rules.file_names:
        return True
    # PyTorch's weights have this ending too, and Python reads it only in its own folders.
    if path.endswith(".pth") and len(names) == 1:
        return True
    stems = _STEMS.union(rules.stems, rules.plugin_modules)
    return any(name in _FOLDERS or name.endswith(_ENDINGS) or name.partition(".")[0] in stems for name in names)


def plugin_file_names() -> tuple[str, ...]:
    """Return the names of the files that a runner loads as plug-ins wherever it finds them, such as conftest.py."""
    return tuple(f"{module}.py" for module in screening_rules().plugin_modules)


def may_be_plugin(path: str) -> bool:
    """Return whether a path holds the name of such a plug-in, as that of its compiled copy does too."""
    return any(module in path for module in screening_rules().plugin_modules)


def is_shared_config(path: str) -> bool:
    """Return whether a file holds a test runner's settings beside others."""
    return path.rpartition("/")[2] in ("setup.cfg", "pyproject.toml")


def is_named_as_test(path: str) -> bool:
    """Return whether a runner would collect tests from a file of this name."""
    return bool(re.fullmatch("|".join(screening_rules().test_file_patterns), path.rpartition("/")[2]))


def folders_named_for_tests(path: str, wide: bool) -> set[str]:
    """Return the folders on a path that are named `test` or `tests`. `wide` adds `testing`, `testdata` and the like."""
    pattern = _WIDE_TEST_FOLDER if wide else _TEST_FOLDER
    return _matching_folders(path, pattern.fullmatch)


def folders_of_official_test(path: str) -> set[str]:
    """Return the test folders above a file that is known to be a test. A hint in a folder's name is then enough."""
    return _matching_folders(path.rpartition("/")[0], _HINTS_AT_TESTS.search)


def _matching_folders(path: str, matches: Callable[[str], object]) -> set[str]:
    names = path.split("/")
    return {"/".join(names[:depth]) for depth, name in enumerate(names, 1) if matches(name)}


def scripts_of(command: str) -> set[str]:
    """Return the files that a command runs as programs, and not those that it only hands to one."""
    scripts = set()
    for part in re.split(r"[;&|()\n]", command):
        words = [word.strip("'\"") for word in part.split() if not _COMMAND_PREFIX.match(word)]
        if words and _INTERPRETER.fullmatch(words[0]):
            words = list(itertools.dropwhile(_is_interpreter_option, words[1:]))
        if words:
            scripts.add("Makefile" if words[0] == "make" else words[0].removeprefix("./"))
    return scripts


def _is_interpreter_option(word: str) -> bool:
    return word.startswith("-") and word not in ("-m", "-c")


def shadows_import(path: str) -> bool:
    """Return whether a new file at `path` would be imported in the place of a test tool or of a standard module."""
    names = path.split("/")
    if names[0] in ("src", "lib") and len(names) > 1:
        names = names[1:]
    top, *below = names
    if "." in top and not top.endswith((".py", ".so")):
        return False
    rules = screening_rules()
    module = top.partition(".")[0]
    prefixes = _IMPORT_PREFIXES + rules.import_prefixes
    if not (module in _IMPORTS or module in rules.imports or module.startswith(prefixes)):
        return False
    # A folder without __init__.py loses to the real module.
    return not below or below[0].startswith("__init__.")


def runner_settings(path: str, data: bytes) -> object:
    """Return the test runners' part of a setup.cfg or pyproject.toml, in a form that can be compared."""
    if not path.endswith(".toml"):
        return [line for line, is_runners in _classify_lines(path, data) if is_runners and line.strip()]
    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool", {})
        return [tools.get(name) for name in _pyproject_tools()]
    except (ValueError, AttributeError, RecursionError):
        return data


def with_runner_settings(path: str, data: bytes, official: bytes) -> bytes:
    """Return `data` with the test runners' part taken from `official`, or all of `official` if that cannot be done."""
    lines = [line for line, is_runners in _classify_lines(path, data) if not is_runners]
    lines += [line for line, is_runners in _classify_lines(path, official) if is_runners]
    spliced = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
    return spliced if runner_settings(path, spliced) == runner_settings(path, official) else official


def _pyproject_tools() -> tuple[str, ...]:
    return _PYPROJECT_TOOLS + screening_rules().pyproject_tools


def _runner_section(path: str) -> re.Pattern[str]:
    """Return a pattern for the line that begins one of the runners' sections."""
    if path.endswith(".toml"):
        tools = "|".join(map(re.escape, _pyproject_tools()))
        return re.compile(rf"\s*\[+\s*tool\.({tools})\b")
    sections = "|".join(map(re.escape, _SETUP_CFG_SECTIONS + screening_rules().setup_cfg_sections))
    return re.compile(rf"\[\s*({sections})")


def _classify_lines(path: str, data: bytes) -> Iterator[tuple[str, bool]]:
    """Yield each line, and whether it lies in one of the runners' sections."""
    section = _runner_section(path)
    inside = False
    for line in data.decode("utf-8-sig", errors="surrogateescape").splitlines():
        if section.match(line):
            inside = True
        elif line.startswith("[") and re.split("[#;]", line)[0].rstrip().endswith("]"):
            # The reader of .cfg files takes "[x" without its closing bracket for a key, and stays in the section.
            inside = False
        yield line, inside
