"""A task source on disk: a file, a folder of data files, or Harbor folders."""

import os
from pathlib import Path

from appliance.errors import UserError
from appliance.tasks.layout import UNNAMED, split_files

_DEPTH = 3
_ENTRY_LIMIT = 200_000


class LocalFiles:
    """The files of a source on disk. `splits` maps each split to the names of its files."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self.splits = _folder_splits(source) if os.path.isdir(source) else {UNNAMED: [""]}

    def path(self, name: str) -> Path:
        return self._source / name


def _folder_splits(source: Path) -> dict[str, list[str]]:
    def raise_unreadable(error: OSError) -> None:
        raise UserError(f"Cannot read the folder {error.filename}: {error.strerror}.", "Check its permissions.")

    names: list[str] = []
    harbor_tasks: list[str] = []
    entries = 0
    for parent, folders, files in os.walk(source, onerror=raise_unreadable, followlinks=True):
        relative = Path(parent).relative_to(source)
        entries += len(folders) + len(files)
        if entries > _ENTRY_LIMIT:
            raise UserError(f"The folder {source} holds over {_ENTRY_LIMIT:,} entries.", "Give the tasks' own folder.")
        # A task that has lost its task.toml is still one, so that it is named and not skipped.
        is_task = "task.toml" in files or ("instruction.md" in files and "tests" in folders)
        if is_task:
            harbor_tasks.append(str(relative))
        names += [str(relative / name) for name in files]
        deeper = not is_task and len(relative.parts) < _DEPTH
        folders[:] = [name for name in folders if deeper and not name.startswith(".")]
    return {UNNAMED: sorted(harbor_tasks)} if harbor_tasks else split_files(names, source / "README.md")
