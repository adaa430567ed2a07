"""A project's test files as syntax trees: where a test is defined, and the code around it."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import PurePosixPath

from appliance.gym.build.project_tests import ProjectTests, is_regular_file, is_test_file
from appliance.records import FileChange
from appliance.tasks.starter.source import FunctionNode, PythonSource, function_definitions, parse_source

_parse_cached = lru_cache(256)(parse_source)
"""Every candidate reads the same test files. The trees are shared, so nothing may change one."""


class SuiteSource:
    """The source code of a project's tests, after some changes to its files."""

    def __init__(self, tests: ProjectTests, python_files: Iterable[str], changes: Iterable[FileChange]) -> None:
        self._tests = tests
        self._changes = {file.path: file for file in changes}
        paths = {*python_files, *self._changes}
        self.test_files = sorted(path for path in paths if path.endswith(".py") and is_test_file(path))

    def read(self, path: str) -> PythonSource | None:
        """Return any Python file of the project, or None if it is absent or does not parse."""
        file = self._changes.get(path) or self._tests.read_file(path)
        return _parse_cached(file.data) if is_regular_file(file) else None

    def find_test(self, path: str, name: str) -> tuple[str, list[FunctionNode]]:
        """Return the file that defines a test of `path`, and its functions. A class may inherit it from elsewhere."""
        for file in self._with_helpers(path, []):
            source = self.read(file)
            functions = _functions_named(source, name) if source else []
            if functions:
                return file, functions
        return path, []

    def top_level(self, path: str) -> list[ast.stmt]:
        """Return the statements of a test file, after those of its conftest files and of the helpers it imports."""
        conftests = [str(folder / "conftest.py") for folder in reversed(PurePosixPath(path).parents)]
        files: list[str] = []
        for importer in (*conftests, path):
            if importer in self.test_files:
                files += [file for file in reversed(self._with_helpers(importer, [])) if file not in files]
        return [statement for file in files for statement in self._script_statements(file)]

    def _with_helpers(self, path: str, visited: list[str]) -> list[str]:
        """Add `path` to `visited`, then the test files that it imports from, directly or not, and return the list."""
        if path not in visited:
            visited.append(path)
            for statement in self._statements(path):
                if isinstance(statement, ast.ImportFrom) and (helper := self._imported_helper(path, statement)):
                    self._with_helpers(helper, visited)
        return visited

    def _imported_helper(self, path: str, statement: ast.ImportFrom) -> str:
        """Return the test file that an import in `path` reads, or nothing if it reads another kind of file."""
        module = (statement.module or "").replace(".", "/")
        folders = list(PurePosixPath(path).parents)
        if statement.level:
            folders = folders[statement.level - 1 : statement.level]
        for folder in folders:
            for file in (f"{folder / module}.py", str(folder / module / "__init__.py")):
                if file in self.test_files:
                    return file
        return ""

    def _script_statements(self, path: str) -> Iterator[ast.stmt]:
        """Yield a file's statements, with its imports rewritten for a script that has its helpers pasted in."""
        for statement in self._statements(path):
            if not isinstance(statement, ast.ImportFrom):
                yield statement
            elif self._imported_helper(path, statement):
                for alias in statement.names:
                    if alias.asname:
                        yield ast.parse(f"{alias.asname} = {alias.name}").body[0]
            elif statement.level:
                package = self._package_of(path)
                parts = [*package[: len(package) + 1 - statement.level], statement.module]
                yield ast.ImportFrom(".".join(filter(None, parts)), statement.names, level=0)
            elif statement.module != "__future__":
                yield statement

    def _statements(self, path: str) -> list[ast.stmt]:
        source = self.read(path)
        return source.tree.body if source else []

    def _package_of(self, path: str) -> list[str]:
        """Return the parts of the dotted name of the package that holds a file."""
        names: list[str] = []
        for folder in PurePosixPath(path).parents:
            if not folder.name or not self.read(str(folder / "__init__.py")):
                break
            names.insert(0, folder.name)
        return names


def names_by_file(test_ids: Iterable[str], test_files: Sequence[str]) -> dict[str, set[str]]:
    """Return the functions that pytest's or unittest's ids name, as `name` or `Class.name`, by file."""
    names = defaultdict(set)
    for test in test_ids:
        file, separator, name = test.partition("[")[0].partition("::")
        if separator:
            names[file].add(name.replace("::", "."))
            continue
        # unittest names a module, from wherever its search began.
        qualifier, _, method = test.rpartition(".")
        module, _, class_name = qualifier.rpartition(".")
        path_end = f"/{'/'.join(filter(None, module.split('.')))}.py"
        for file in test_files:
            if f"/{file}".endswith(path_end):
                names[file].add(f"{class_name}.{method}")
    return names


def _functions_named(source: PythonSource, name: str) -> list[FunctionNode]:
    """Return the definitions of a test. One that its class inherits is looked for in the file's other classes."""
    definitions = function_definitions(source.tree)
    if name in source.functions:
        return [function for dotted_name, function in definitions if dotted_name == name]
    if "." not in name:
        return []
    method = name.rpartition(".")[2]
    return [function for dotted_name, function in definitions if "." in dotted_name and function.name == method]
