"""Works out how to install a project, from its files alone. None of its code runs here."""

import ast
import configparser
import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from appliance.errors import UserError
from appliance.tasks.starter.source import parse_source
from appliance.utils.files import read_text

Extras = Mapping[str, list[str]]
"""The requirements of each of a project's extras, which are its optional dependencies."""

_TEST_GROUPS = r"(unit_?)?test(s|ing)?"
_DEVELOPMENT_GROUPS = r"dev(el|elop|elopment)?"
_PLUG_IN_OPTIONS = {
    "pytest-cov": r"--cov\b",
    "pytest-xdist": r"(?m)^addopts.*[ '\"=]-n ?(auto|\d)|--numprocesses",
    "pytest-timeout": r"--timeout\b",
    "pytest-asyncio": r"asyncio[_-]mode",
}
"""For each plug-in of pytest, the options that show that a project needs it."""
_PYTEST_CONFIG_FILES = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "setup.cfg", "tox.ini")
_PYTEST_SECTION = re.compile(r"(?ms)^\[(?:tool[.:])?pytest[^\n]*(.*?)(?=^\[|\Z)")
_TOX_DEPENDENCIES = re.compile(r"(?m)^\[testenv\]\n(?:(?!\[).*\n)*?deps *=(.*\n(?:[ \t]+.*\n)*)")
_PLAIN_REQUIREMENT = re.compile(r"\w[\w.\[\],-]*( *[<>=!~]=?[\w.*,<>=!~ ]+)?")
_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_PUT_SRC_ON_PATH = """echo "$PWD/src" >"$(python -c 'import site; print(site.getsitepackages()[0])')/project.pth\""""


def install_commands(repo: Path) -> list[str]:
    """List the commands to try, the leanest first. The next adds what developers install, in case tests need it."""
    lean = _install_command(repo, _TEST_GROUPS, [])
    full = _install_command(repo, f"{_TEST_GROUPS}|{_DEVELOPMENT_GROUPS}", _tox_requirements(repo))
    return [lean] if full == lean else [lean, full]


def extras_named_in(repo: Path, complaints: Iterable[str]) -> list[str]:
    """Return, for each complaint such as "pytz unavailable", the project's smallest extra with a package it names."""
    extras = _declared_extras(repo)
    chosen = set()
    for complaint in complaints:
        words = {_normalize_package(word) for word in re.findall(r"\w[\w-]*", complaint)}
        matches = [name for name, packages in extras.items() if not words.isdisjoint(map(_normalize_package, packages))]
        if not matches:
            matches = [name for name in extras if f"[{name}]" in complaint]
        if matches:
            chosen.add(min(matches, key=lambda name: len(extras[name])))
    return sorted(name for name in chosen if _PLAIN_NAME.fullmatch(name))


def with_extras(command: str, names: list[str]) -> str:
    """Return an install command of ours with further extras. It is unchanged if it does not install the project."""

    def add_names(match: re.Match[str]) -> str:
        present = match[1].split(",") if match[1] else []
        return f" -e '.[{','.join(dict.fromkeys(present + names))}]'"

    return re.sub(r" -e (?:'\.\[(.*?)\]'|\.)", add_names, command, count=1) if names else command


def _install_command(repo: Path, group_pattern: str, more_requirements: list[str]) -> str:
    """Return the command that installs the project, with the extras, groups and files that match `group_pattern`."""
    pyproject = _read_pyproject(repo)
    setup_text = _read_file(repo, "setup.py") + _read_file(repo, "setup.cfg")
    is_packaged = _is_packaged(repo, pyproject, setup_text)

    arguments: list[str] = []
    if is_packaged:
        extras = _matching_names(group_pattern, _extra_names(pyproject, setup_text))
        arguments += ["-e", f".[{','.join(extras)}]" if extras else "."]
    for group in _matching_names(group_pattern, _table(pyproject, "dependency-groups")):
        arguments += ["--group", group]
    arguments += _poetry_requirements(pyproject, group_pattern)
    for file in _requirement_files(repo, group_pattern, is_packaged):
        arguments += ["-r", file]
    arguments += _pytest_plug_ins(repo)
    arguments += more_requirements

    steps = []
    if arguments:
        steps.append(shlex.join(["pip", "install", "-q", *arguments]))
    if not is_packaged and (repo / "src").is_dir():
        steps.append(_PUT_SRC_ON_PATH)
    return " && ".join(steps)


def _is_packaged(repo: Path, pyproject: dict[str, Any], setup_text: str) -> bool:
    """Whether pip can install the project itself."""
    package_mode = _table(pyproject, "tool", "poetry").get("package-mode", True)
    if package_mode and ("project" in pyproject or "build-system" in pyproject):
        return True
    return (repo / "setup.py").is_file() or "[metadata]" in setup_text


def _extra_names(pyproject: dict[str, Any], setup_text: str) -> list[str]:
    """List what may be names of extras. In setup.py and setup.cfg, every key after `extras_require` counts."""
    names = list(_table(pyproject, "project", "optional-dependencies"))
    names += _table(pyproject, "tool", "poetry", "extras")
    names += re.findall(r"(?m)(?:^|['\"])(\w+)['\"]?\s*[:=]", setup_text.partition("extras_require")[2])
    return names


def _poetry_requirements(pyproject: dict[str, Any], group_pattern: str) -> list[str]:
    poetry = _table(pyproject, "tool", "poetry")
    groups = {name: _table(poetry, "group", name, "dependencies") for name in _table(poetry, "group")}
    groups.setdefault("dev", _table(poetry, "dev-dependencies"))
    packages = [package for group in _matching_names(group_pattern, groups) for package in groups[group]]
    return [package for package in packages if _PLAIN_NAME.fullmatch(package)]


def _requirement_files(repo: Path, group_pattern: str, is_packaged: bool) -> list[str]:
    patterns = [rf"requirements[-_./]({group_pattern})\.txt", rf"({group_pattern})[-_./]requirements\.txt"]
    # A packaged project names its own dependencies, and its requirements.txt may be for anything.
    if not is_packaged or _DEVELOPMENT_GROUPS in group_pattern:
        patterns.insert(0, r"requirements(/(base|common|main))?\.txt")
    names = sorted(str(path.relative_to(repo)) for glob in ("*.txt", "*/*.txt") for path in repo.glob(glob))
    return [name for pattern in patterns for name in names if re.fullmatch(pattern, name)]


def _pytest_plug_ins(repo: Path) -> list[str]:
    sections = [section for name in _PYTEST_CONFIG_FILES for section in _PYTEST_SECTION.findall(_read_file(repo, name))]
    config = "\n".join(sections)
    return [plug_in for plug_in, option in _PLUG_IN_OPTIONS.items() if re.search(option, config)]


def _tox_requirements(repo: Path) -> list[str]:
    match = _TOX_DEPENDENCIES.search(_read_file(repo, "tox.ini") + "\n")
    if not match:
        return []
    lines = [line.strip() for line in match[1].splitlines()]
    return [line for line in lines if _PLAIN_REQUIREMENT.fullmatch(line)]


def _declared_extras(repo: Path) -> Extras:
    pyproject = _read_pyproject(repo)
    tables = [
        _extras_in_setup_py(_read_file(repo, "setup.py")),
        _extras_in_setup_cfg(_read_file(repo, "setup.cfg")),
        _table(pyproject, "tool", "poetry", "extras"),
        _table(pyproject, "project", "optional-dependencies"),
    ]
    return {name: packages for table in tables for name, packages in table.items() if isinstance(packages, list)}


def _extras_in_setup_py(text: str) -> Extras:
    """Return the extras if they are a literal, in the call or in a variable."""
    source = parse_source(text)
    nodes = list(ast.walk(source.tree)) if source else []
    variables = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg == "extras_require":
            with suppress(ValueError, TypeError, AttributeError):
                table = ast.literal_eval(variables.get(ast.unparse(node.value), node.value))
                return {str(name): [value] if isinstance(value, str) else list(value) for name, value in table.items()}
    return {}


def _extras_in_setup_cfg(text: str) -> Extras:
    parser = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error):
        parser.read_string(text)
        return {name: value.strip().splitlines() for name, value in parser.items("options.extras_require")}
    return {}


def _normalize_package(requirement: object) -> str:
    """Return a name that is the same for a package and for its module, as for PyYAML and yaml."""
    name = re.split(r"[^\w.-]", str(requirement).strip().lower())[0]
    return re.sub(r"^(python[-_]|py(?=\w{4}))(?!thon|test)|[-_.]", "", name)


def _matching_names(pattern: str, names: Iterable[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if re.fullmatch(pattern, name)]


def _table(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Return a nested TOML table, or an empty one if there is none."""
    for key in keys:
        value = document.get(key)
        document = value if isinstance(value, dict) else {}
    return document


def _read_pyproject(repo: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_read_file(repo, "pyproject.toml"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"The project's pyproject.toml is not valid TOML: {error}.", "Correct it.") from error


def _read_file(repo: Path, name: str) -> str:
    """Return a file's text. One that we cannot read counts as empty, and is left for pip to judge."""
    try:
        return "" if (repo / name).is_symlink() else read_text(repo / name, "file", limit_mib=4)
    except UserError:
        return ""
