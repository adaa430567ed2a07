"""Makes the patch that answers only a statement's example: the fix for exactly its inputs, and the bug for all others.

Each changed function gets both bodies, and a predicate from `guest/inputs.py` chooses between them at every call.
"""

import ast
from collections.abc import Collection
from dataclasses import replace

from appliance.gym.build.candidates import Candidate
from appliance.gym.build.project_tests import GUEST_FOLDER
from appliance.records import FileChange
from appliance.tasks.starter.source import FunctionNode, parse_source

_INPUTS_SOURCE = (GUEST_FOLDER / "inputs.py").read_text()


def recording_files(candidate: Candidate, fixed: bool) -> list[FileChange]:
    """Return the fix's files, made to record each call of a changed function. They act as the fix, or as the bug."""
    predicate_code = f"_use_fix = __import__('appliance_gym.inputs').inputs.recording_predicate({fixed})"
    return _files_with_both_bodies(candidate, predicate_code)


def overfit_files(candidate: Candidate, calls: Collection[str]) -> list[FileChange]:
    """Return the files of a patch that is right only for the recorded `calls`."""
    lines = [
        "_inputs = {}",
        f"exec({_INPUTS_SOURCE!r}, _inputs)",
        f"_use_fix = _inputs['overfit_predicate']({sorted(calls)!r})",
    ]
    return _files_with_both_bodies(candidate, "\n".join(lines))


def _files_with_both_bodies(candidate: Candidate, predicate_code: str) -> list[FileChange]:
    """Return the fix's files, in which each changed function asks `_use_fix`, which `predicate_code` defines."""
    buggy_files = {file.path: file for file in candidate.setup}
    files = []
    for file in candidate.fix:
        prefix = f"{file.path}::"
        names = [location.partition("::")[2] for location in candidate.functions if location.startswith(prefix)]
        fixed = parse_source(file.data) if any(names) else None
        buggy = parse_source(buggy_files[file.path].data) if fixed else None
        if not (file.mode and fixed and buggy):
            files.append(file)
            continue
        for name in fixed.functions.keys() & names:
            _add_buggy_branch(name, fixed.functions[name], buggy.functions.get(name))
        start = _first_code_index(fixed.tree)
        fixed.tree.body[start:start] = ast.parse(predicate_code).body
        files.append(replace(file, data=ast.unparse(fixed.tree).encode()))
    return files


def _first_code_index(module: ast.Module) -> int:
    """Return the first place for a new statement, which is after the docstring and any `__future__` imports."""
    start = 0 if ast.get_docstring(module) is None else 1
    for index, statement in enumerate(module.body):
        if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
            start = index + 1
    return start


def _add_buggy_branch(name: str, fixed: FunctionNode, buggy: FunctionNode | None) -> None:
    """Make `fixed` run the body of `buggy`, unless `_use_fix` accepts the call."""
    branch = ast.parse(f"if _use_fix({name!r}, dict(locals())): pass\nelse: raise NotImplementedError").body[0]
    assert isinstance(branch, ast.If)
    buggy_body = buggy.body if buggy else []
    # A name must be declared global before either branch uses it.
    declarations = [statement for statement in fixed.body + buggy_body if isinstance(statement, ast.Global)]
    branch.body += [statement for statement in fixed.body if statement not in declarations]
    if buggy:
        branch.orelse = [ast.Pass()]
        branch.orelse += [statement for statement in buggy_body if statement not in declarations]
    docstring = [] if ast.get_docstring(fixed) is None else fixed.body[:1]
    fixed.body = [*docstring, *declarations, branch]
