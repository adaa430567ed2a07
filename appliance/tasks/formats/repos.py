"""The way to test each repository of SWE-bench and SWE-Gym. Their rows give neither the command nor the image."""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from appliance.errors import UserError
from appliance.records import Dialect
from appliance.tasks.formats.shell import FROM_SOURCE, REBUILD, files_to_test, script, with_arguments

# The makers generate this locale as they test. Here no file outlives activation, so an image without it falls back.
_UTF8 = (
    "if locale -a 2>/dev/null | grep -qix 'en_US.utf-*8'; then LANG=en_US.UTF-8; else LANG=C.UTF-8; fi\n"
    "export LANG LC_ALL=$LANG LANGUAGE=en_US:en"
)
_OLD_DJANGO = ("1.4", "1.5", "1.6", "1.7", "1.8", "1.9", "1.10", "1.11", "2.0", "2.1", "2.2")
_OLD_ASTROPY = ("0.1", "0.2", "0.3", "0.4", "1.1", "1.2", "1.3")
_CLASSIC = "-vv -o console_output_style=classic"


def _on_files(command: str, test_patch: str) -> str:
    return with_arguments(command, files_to_test(test_patch))


def _on_modules(command: str, test_patch: str) -> str:
    modules = [path.removeprefix("tests/").removesuffix(".py").replace("/", ".") for path in files_to_test(test_patch)]
    return with_arguments(command, modules)


def _on_cases(command: str, test_patch: str) -> str:
    cases = re.findall(r"\[case ([^\]]+)\]", test_patch)
    return f"{command} -k {shlex.quote(' or '.join(cases))}"


@dataclass(frozen=True)
class RepoSpec:
    """The commands that activate, rebuild and test one repository."""

    command: str = "pytest -rA"
    dialect: Dialect = Dialect.PYTEST
    activate: str = ""
    rebuild: str = ""
    select: Callable[[str, str], str] = _on_files
    """Adds the tests of a `test_patch` to the command."""
    command_by_version: Mapping[str, str] = field(default_factory=dict)
    activate_by_version: Mapping[str, str] = field(default_factory=dict)

    def test_command(self, version: str, test_patch: str) -> str:
        if not version and (self.command_by_version or self.activate_by_version):
            raise UserError('version must be text such as "1.10", since it decides how this repository is tested.')
        return self.select(self.command_by_version.get(version, self.command), test_patch)

    def activation(self, version: str) -> str:
        return self.activate_by_version.get(version, self.activate)


SWE_BENCH = {
    "astropy/astropy": RepoSpec(
        rebuild=REBUILD, command_by_version=dict.fromkeys(_OLD_ASTROPY, f"pytest -rA {_CLASSIC} --tb=no")
    ),
    "django/django": RepoSpec(
        "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1",
        Dialect.DJANGO,
        select=_on_modules,
        command_by_version={"1.9": "./tests/runtests.py --verbosity 2"},
        activate_by_version=dict.fromkeys(_OLD_DJANGO, script(_UTF8, "export PYTHONIOENCODING=utf8", FROM_SOURCE))
        | dict.fromkeys(("3.0", "3.1", "3.2"), _UTF8),
    ),
    "marshmallow-code/marshmallow": RepoSpec(),
    "matplotlib/matplotlib": RepoSpec(rebuild=REBUILD),
    "mwaskom/seaborn": RepoSpec("pytest --no-header -rA"),
    "pallets/flask": RepoSpec(),
    "psf/requests": RepoSpec(activate=FROM_SOURCE),
    "pvlib/pvlib-python": RepoSpec(),
    "pydata/xarray": RepoSpec(),
    "pydicom/pydicom": RepoSpec(),
    "pylint-dev/astroid": RepoSpec(),
    "pylint-dev/pylint": RepoSpec(),
    "pytest-dev/pytest": RepoSpec(),
    "pyvista/pyvista": RepoSpec(),
    "scikit-learn/scikit-learn": RepoSpec(rebuild=REBUILD),
    "sphinx-doc/sphinx": RepoSpec("tox --current-env -epy39 -v --"),
    "sqlfluff/sqlfluff": RepoSpec(),
    "sympy/sympy": RepoSpec(
        "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose", Dialect.SYMPY
    ),
}
SWE_GYM = {
    "bokeh/bokeh": RepoSpec("pytest -n0 -rA"),
    "conan-io/conan": RepoSpec("pytest -n0 -rA", activate=FROM_SOURCE),
    "dask/dask": RepoSpec("pytest -n0 -rA --color=no"),
    "facebookresearch/hydra": RepoSpec("pytest -rA --tb=long"),
    "getmoto/moto": RepoSpec("pytest -n0 -rA"),
    "iterative/dvc": RepoSpec(),
    "modin-project/modin": RepoSpec("pytest -n0 -rA"),
    "pandas-dev/pandas": RepoSpec("pytest -rA --tb=long", rebuild=REBUILD),
    "project-monai/monai": RepoSpec(),
    "pydantic/pydantic": RepoSpec(
        f"pytest -rA --tb=short {_CLASSIC} --no-header", activate='export PATH="$HOME/.local/bin:$PATH"'
    ),
    "python/mypy": RepoSpec(
        "pytest -n0 -rA",
        select=_on_cases,
        command_by_version=dict.fromkeys(("1.7", "1.8", "1.9", "1.10", "1.11"), "pytest -rA"),
    ),
}

# The makers name most parsers after the repository that they were first written for.
_PYTEST_PARSERS = re.compile(
    "pytest(_\\w+)?|astroid|astropy|bokeh|conan|dask|dvc|flask|hydra|marshmallow|matplotlib|modin|monai|moto|mypy|"
    "pandas|pvlib|pydantic|pydicom|pylint|pyvista|requests|scikit|seaborn|sphinx|sqlfluff|xarray"
)


def dialect_of(log_parser: str) -> Dialect:
    """Return the dialect of the ids that one of SWE-bench's log parsers produces."""
    name = log_parser.removeprefix("parse_log_")
    if name in ("django", "sympy"):
        return Dialect(name)
    if not _PYTEST_PARSERS.fullmatch(name):
        raise UserError(f"the log parser {log_parser[:100]!r} is not supported, only those of Python's test runners.")
    return Dialect.PYTEST
