"""A project's test files as syntax: where a test is defined, and the code around it."""

import ast
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath

from appliance.gym.build.hide_tests import functions_named
from appliance.tasks.starter.source import Function, Source


class Suite:
    def __init__(self, test_files: Sequence[str], read: Callable[[str], Source | None]) -> None:
        """`read` gives any Python file of the project, or None."""
        self.files = test_files
        self.read = read

    def definitions(self, path: str, name: str) -> tuple[str, list[Function]]:
        """The file that defines a test of `path`, and its functions. A class may inherit it from another file."""
        for file in self._with_helpers(path, []):
            source = self.read(file)
            if source and (functions := functions_named(source, [name])):
                return file, functions
        return path, []

    def top_level(self, path: str) -> list[ast.stmt]:
        """The statements of a test file, after those of its conftest files and of the helpers that it imports from."""
        conftests = [str(folder / "conftest.py") for folder in reversed(PurePosixPath(path).parents)]
        files: list[str] = []
        for each in (*conftests, path):
            if each in self.files:
                files += [file for file in reversed(self._with_helpers(each, [])) if file not in files]
        return [statement for file in files for statement in self._standing_alone(file)]

    def _with_helpers(self, path: str, found: list[str]) -> list[str]:
        if path not in found:
            found.append(path)
            source = self.read(path)
            for statement in source.tree.body if source else ():
                if isinstance(statement, ast.ImportFrom) and (helper := self._helper(path, statement)):
                    self._with_helpers(helper, found)
        return found

    def _helper(self, path: str, statement: ast.ImportFrom) -> str:
        """The test file that this import reads, if it is one."""
        module = (statement.module or "").replace(".", "/")
        parents = list(PurePosixPath(path).parents)
        for folder in parents[statement.level - 1 : statement.level] if statement.level else parents:
            for file in (f"{folder / module}.py", str(folder / module / "__init__.py")):
                if file in self.files:
                    return file
        return ""

    def _standing_alone(self, path: str) -> Iterator[ast.stmt]:
        source = self.read(path)
        for statement in source.tree.body if source else ():
            if not isinstance(statement, ast.ImportFrom):
                yield statement
            elif self._helper(path, statement):
                renamed = (each for each in statement.names if each.asname)
                yield from (ast.parse(f"{each.asname} = {each.name}").body[0] for each in renamed)
            elif statement.level:
                package = self._package(path)
                parts = [*package[: len(package) + 1 - statement.level], statement.module]
                yield ast.ImportFrom(".".join(filter(None, parts)), statement.names, 0)
            elif statement.module != "__future__":
                yield statement

    def _package(self, path: str) -> list[str]:
        names: list[str] = []
        for folder in PurePosixPath(path).parents:
            if not folder.name or not self.read(str(folder / "__init__.py")):
                break
            names.insert(0, folder.name)
        return names
