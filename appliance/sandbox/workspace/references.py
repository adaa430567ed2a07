"""Finds out whether some code refers to a file: by importing it, or by its name in a string."""

import re
from collections.abc import Iterable

from appliance.records import FileChange

_IMPORT = re.compile(
    rb"(?m)^[ \t]*(?:from[ \t]+\S+[ \t]+import[ \t]*\([^)]*|(?:from|import)[ \t].*)|(?:import_module|__import__)\(.*"
)
_WORD = re.compile(rb"\w+")
_FILE_NAME = re.compile(rb"[\w.-]+")
_SOURCE_FOLDERS = ("", "src", "lib")


class ReferenceIndex:
    """An index of the modules that some files import, and of the file names that they mention."""

    def __init__(self, files: Iterable[FileChange]) -> None:
        self._imported: set[bytes] = set()
        self._mentioned: set[bytes] = set()
        self._folders = set(_SOURCE_FOLDERS)
        for file in files:
            self.add(file)

    def add(self, file: FileChange) -> None:
        if b"\0" in file.data:
            return
        self._mentioned.update(_FILE_NAME.findall(file.data))
        if file.path.endswith(".py"):
            self._imported.update(word for line in _IMPORT.findall(file.data) for word in _WORD.findall(line))
            self._folders.add(file.path.rpartition("/")[0])

    def refers_to(self, path: str) -> bool:
        """Return whether any of the files refers to `path`."""
        if not path.endswith(".py"):
            return self._names_data(path)
        folder, _, module = path.removesuffix(".py").removesuffix("/__init__").rpartition("/")
        # Otherwise a copy under build/ would pass for the module that it is a copy of.
        while folder not in self._folders and _bytes(folder.rpartition("/")[2]) in self._imported:
            folder = folder.rpartition("/")[0]
        return _bytes(module) in self._imported and folder in self._folders

    def _names_data(self, path: str) -> bool:
        """Return whether a data file is named in full, or by folder and ending, as in `glob("locales/*.json")`."""
        folder, _, name = path.rpartition("/")
        by_kind = (folder.rpartition("/")[2], "." + name.rpartition(".")[2])
        return _bytes(name) in self._mentioned or self._mentioned.issuperset(map(_bytes, by_kind))


def _bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
