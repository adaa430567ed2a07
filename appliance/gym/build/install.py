"""Works out how to install a project, from its files alone. None of its code runs here."""

import re
import shlex
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from appliance.errors import UserError
from appliance.gym.build import extras
from appliance.utils.files import read_text

_FOR_TESTS, _FOR_DEVELOPMENT = r"(unit_?)?test(s|ing)?", r"dev(el|elop|elopment)?"
_PLUG_INS = {
    "pytest-cov": r"--cov\b",
    "pytest-xdist": r"(?m)^addopts.*[ '\"=]-n ?(auto|\d)|--numprocesses",
    "pytest-timeout": r"--timeout\b",
    "pytest-asyncio": r"asyncio[_-]mode",
}
_SETTINGS = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "setup.cfg", "tox.ini")
_PYTEST_SECTION = re.compile(r"(?ms)^\[(?:tool[.:])?pytest[^\n]*(.*?)(?=^\[|\Z)")
_SRC_ON_PATH = """echo "$PWD/src" >"$(python -c 'import site; print(site.getsitepackages()[0])')/project.pth\""""


def install_commands(repo: Path) -> list[str]:
    """The leanest first. The next is for when the tests lack a module: it adds what developers install."""
    lean, full = _command(repo, _FOR_TESTS, []), _command(repo, f"{_FOR_TESTS}|{_FOR_DEVELOPMENT}", _from_tox(repo))
    return list(dict.fromkeys([lean, full]))


def extras_named_in(repo: Path, complaints: Iterable[str]) -> list[str]:
    """The extras that the project declares, and whose packages the tests complain of lacking."""
    document = _pyproject(repo)
    tables = [
        extras.in_setup_py(_text(repo, "setup.py")),
        extras.in_setup_cfg(_text(repo, "setup.cfg")),
        _table(document, "tool", "poetry", "extras"),
        _table(document, "project", "optional-dependencies"),
    ]
    declared = {name: each for table in tables for name, each in table.items() if isinstance(each, list)}
    return extras.named_in(declared, complaints)


def with_extras(command: str, names: list[str]) -> str:
    """An install command of ours, with further extras. It is unchanged if it does not install the project."""

    def extended(match: re.Match[str]) -> str:
        present = match[1].split(",") if match[1] else []
        return f" -e '.[{','.join(dict.fromkeys([*present, *names]))}]'"

    return re.sub(r" -e (?:'\.\[(.*?)\]'|\.)", extended, command, count=1) if names else command


def _command(repo: Path, purpose: str, more: list[str]) -> str:
    def named(names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if re.fullmatch(purpose, name)]

    document, setup = _pyproject(repo), _text(repo, "setup.py") + _text(repo, "setup.cfg")
    poetry = _table(document, "tool", "poetry")
    packaged = bool(poetry.get("package-mode", True) and document.keys() & {"project", "build-system"})
    packaged = packaged or (repo / "setup.py").is_file() or "[metadata]" in setup
    words: list[str] = []
    if packaged:
        declared = [*_table(document, "project", "optional-dependencies"), *_table(poetry, "extras")]
        if "extras_require" in setup:
            declared += re.findall(r"(?m)(?:^|['\"])(\w+)['\"]?\s*[:=]", setup.partition("extras_require")[2])
        words += ["-e", f".[{','.join(named(declared))}]".removesuffix("[]")]
    words += [word for group in named(_table(document, "dependency-groups")) for word in ("--group", group)]
    groups = {name: _table(poetry, "group", name, "dependencies") for name in _table(poetry, "group")}
    groups.setdefault("dev", _table(poetry, "dev-dependencies"))
    words += [name for group in named(groups) for name in groups[group] if re.fullmatch(r"\w[\w.-]*", name)]
    words += [word for file in _requirement_files(repo, purpose, packaged) for word in ("-r", file)]
    settings = "\n".join(part for name in _SETTINGS for part in _PYTEST_SECTION.findall(_text(repo, name)))
    words += [name for name, sign in _PLUG_INS.items() if re.search(sign, settings)] + more
    steps = [shlex.join(["pip", "install", "-q", *words])] if words else []
    return " && ".join([*steps, *[_SRC_ON_PATH] * (not packaged and (repo / "src").is_dir())])


def _requirement_files(repo: Path, purpose: str, packaged: bool) -> list[str]:
    """A packaged project names its own dependencies, and its requirements.txt may be for anything."""
    shapes = [rf"requirements[-_./]({purpose})\.txt", rf"({purpose})[-_./]requirements\.txt"]
    if not packaged or "dev" in purpose:
        shapes.insert(0, r"requirements(/(base|common|main))?\.txt")
    names = sorted(str(path.relative_to(repo)) for pattern in ("*.txt", "*/*.txt") for path in repo.glob(pattern))
    return [name for shape in shapes for name in names if re.fullmatch(shape, name)]


def _from_tox(repo: Path) -> list[str]:
    found = re.search(r"(?m)^\[testenv\]\n(?:(?!\[).*\n)*?deps *=(.*\n(?:[ \t]+.*\n)*)", _text(repo, "tox.ini") + "\n")
    lines = map(str.strip, found[1].splitlines() if found else ())
    return [line for line in lines if re.fullmatch(r"\w[\w.\[\],-]*( *[<>=!~]=?[\w.*,<>=!~ ]+)?", line)]


def _pyproject(repo: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(repo, "pyproject.toml"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"The project's pyproject.toml is not valid TOML: {error}.", "Correct it.") from error


def _table(document: dict[str, Any], *names: str) -> dict[str, Any]:
    for name in names:
        document = found if isinstance(found := document.get(name), dict) else {}
    return document


def _text(repo: Path, name: str) -> str:
    """pip has the last word on a file that we cannot read."""
    try:
        return "" if (repo / name).is_symlink() else read_text(repo / name, "file", limit_mib=4)
    except UserError:
        return ""
