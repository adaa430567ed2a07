"""Finds the changed files that are build products and caches, by the ignore rules that the repository began with."""

import os
import tempfile
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path

from appliance.utils.git import git

_MAX_CACHED_PATHS = 32


def ignored_paths(rules: Mapping[str, bytes], paths: Collection[str]) -> frozenset[str]:
    """Return those of `paths` that git would ignore. `rules` holds the content of each .gitignore.

    Small questions are cached, since a task's episodes mostly change the same few files.
    """
    ask = _ask_git_cached if len(paths) <= _MAX_CACHED_PATHS else _ask_git
    return ask(tuple(rules.items()), frozenset(paths))


def _ask_git(rules: tuple[tuple[str, bytes], ...], paths: frozenset[str]) -> frozenset[str]:
    """Run `git check-ignore` in a repository of our own, where the agent has no say."""
    with tempfile.TemporaryDirectory(prefix="appliance-ignore-") as name:
        folder = Path(name)
        for path, content in rules:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        # This is all that git asks of a repository, and it spares a process.
        for part in ("objects", "refs"):
            (folder / ".git" / part).mkdir(parents=True, exist_ok=True)
        (folder / ".git/HEAD").write_text("ref: refs/heads/main\n")
        # The prefix keeps git from reading a name such as ":(x)" as a pattern.
        asked = b"".join(b"./" + os.fsencode(path) + b"\0" for path in paths)
        result = git(folder, "check-ignore", "-z", "--no-index", "--stdin", stdin=asked)
    return frozenset(os.fsdecode(path).removeprefix("./") for path in result.stdout.split(b"\0") if path)


_ask_git_cached = lru_cache(256)(_ask_git)
