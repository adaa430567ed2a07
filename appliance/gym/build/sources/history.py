"""Commits that change both code and tests, as candidates. Each is reached by a patch from today's files."""

import ast
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from appliance.grading.setup_files import is_mixed, is_setup, named_as_test
from appliance.gym.build.candidates import Candidate, Unfit
from appliance.gym.build.project import is_secret
from appliance.gym.build.project_tests import ProjectTests, is_benchmark, is_test_file
from appliance.records import REGULAR, FileChange
from appliance.tasks.starter.source import Source, parse_source
from appliance.utils.files import MIB
from appliance.utils.git import git

_COMMITS = 2000
_MAX_FILES, _MAX_SETUP_MIB = 10, 8
_NOT_CODE = re.compile(r"(\.|docs?/|examples?/|bench\w*/).*|[^/]*(?<!\.py)|setup\.py|.*\.(md|rst)")

_Tree = dict[str, tuple[int, bytes]]
"""The mode and the object id of each file."""


@dataclass(frozen=True)
class Commit:
    id: str
    parent: str
    code: list[str]
    tests: list[str]

    @property
    def name(self) -> str:
        return f"commit-{self.id[:10]}"


def commits(folder: Path) -> Iterator[Commit]:
    """The newest first, since today's environment suits them best. A merge counts with all that it brings."""
    listed = _git(folder, "log", f"--max-count={_COMMITS}", "--format=%H %P", "--full-history", "--", ".")
    for own, *parents in map(str.split, listed.decode().splitlines()):
        options = ("-r", "-z", "--name-only", "--no-renames", "--relative")
        names = _git(folder, "diff-tree", *options, parents[0], own) if parents else b""
        paths = [path for path in map(os.fsdecode, names.split(b"\0")) if path]
        tests = [*filter(is_test_file, paths)]
        others = (path for path in paths if path not in tests and not is_setup(path) and not is_mixed(path))
        code = [path for path in others if not _NOT_CODE.fullmatch(path)]
        if len(code) <= _MAX_FILES and any(path.endswith(".py") for path in code) and any(map(named_as_test, tests)):
            yield Commit(own, parents[0], code, tests)


def candidate_of(commit: Commit, folder: Path, bench: ProjectTests) -> Candidate:
    assert bench.task.repo_path
    today, before, after = _tree(bench.task.repo_path, "HEAD"), _tree(folder, commit.parent), _tree(folder, commit.id)
    differing = {path for path in today.keys() | before.keys() if today.get(path) != before.get(path)}
    setup = _files(folder, before, differing | {*commit.code, *commit.tests})
    fix, tests = _files(folder, after, commit.code), _files(folder, after, commit.tests)
    old = {each.path: each for each in setup}
    if not all(map(_fits_a_patch, (*fix, *tests, *(old[each.path] for each in (*fix, *tests))))):
        raise Unfit("it changes a file that is not UTF-8")
    setup = [each for each in setup if _fits_a_patch(each) and _fits_a_patch(bench.file(each.path))]
    functions = [name for each in fix if each.path.endswith(".py") for name in _changed(old[each.path], each)]
    test_files = [each.path for each in tests if each.mode and named_as_test(each.path) and not is_benchmark(each.path)]
    if not test_files or not functions:
        raise Unfit("its tests do not tell it from its parent")
    return Candidate(commit.name, "history", "commit", functions, setup, fix, test_files, tests)


def _git(folder: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    """A partial clone would otherwise fetch what it lacks, and so change."""
    return git(folder, *arguments, stdin=stdin, GIT_NO_LAZY_FETCH="1", GIT_ALLOW_PROTOCOL="none").stdout


def _tree(folder: Path, commit: str) -> _Tree:
    entries = (line.split(b"\t", 1) for line in _git(folder, "ls-tree", "-r", "-z", commit).split(b"\0") if line)
    found = {os.fsdecode(path): facts.split() for facts, path in entries}
    files = {path: (int(mode, 8), blob) for path, (mode, kind, blob) in found.items() if kind == b"blob"}
    return {path: each for path, each in files.items() if not is_secret(path.rpartition("/")[2])}


def _files(folder: Path, tree: _Tree, paths: Collection[str]) -> list[FileChange]:
    present = sorted(path for path in paths if path in tree)
    asked = b"".join(tree[path][1] + b"\n" for path in present)
    sizes = _git(folder, "cat-file", "--batch-check=%(objectsize)", stdin=asked).split()
    if len(sizes) != len(present) or not all(map(bytes.isdigit, sizes)):
        raise Unfit("this clone lacks its files")
    if sum(map(int, sizes)) > _MAX_SETUP_MIB * MIB:
        raise Unfit("it is too far from today's files")
    data, at, files = _git(folder, "cat-file", "--batch", stdin=asked), 0, []
    for path, size in zip(present, map(int, sizes), strict=True):
        at = data.index(b"\n", at) + 1
        files.append(FileChange(path, REGULAR if tree[path][0] == 0o100664 else tree[path][0], data[at : at + size]))
        at += size + 1
    return [*files, *(FileChange(path) for path in sorted(paths) if path not in tree)]


def _fits_a_patch(file: FileChange) -> bool:
    """A patch is stored as text. Git writes a file as ASCII only if it takes it for binary."""
    return b"\0" in file.data[:8000] or file.data.decode(errors="replace").encode() == file.data


def _changed(before: FileChange, after: FileChange) -> list[str]:
    old, new = parse_source(before.data), parse_source(after.data)
    if not (old and new):
        raise Unfit("it does not parse")
    was, now = _dumps(old), _dumps(new)
    return [f"{after.path}::{name}" for name in sorted(was.keys() | now.keys()) if was.get(name) != now.get(name)]


def _dumps(source: Source) -> dict[str, str]:
    """Each function's tree, and under the empty name all else."""
    dumps = {name: ast.dump(each) for name, each in source.functions.items()}
    rest = ast.dump(source.tree)
    for each in dumps.values():
        rest = rest.replace(each, "", 1)
    return dumps | {"": rest}
