"""The patch that answers only a statement's example: the fix for exactly its inputs, and the bug for all others."""

import ast
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from appliance.gym.build.candidates import Candidate
from appliance.records import FileChange
from appliance.tasks.starter.source import Function, parse_source

_INPUTS = (Path(__file__).with_name("guest") / "inputs.py").read_text()


def recording(candidate: Candidate, fixed: bool) -> list[FileChange]:
    """The files of the fix, made to note each call of a changed function. They act as the fix does, or as the bug."""
    return _gated(candidate, f"_is_answered = __import__('appliance_gym.inputs').inputs.recording({fixed})")


def answering(candidate: Candidate, calls: Collection[str]) -> list[FileChange]:
    """The files of a patch that is right only for the recorded `calls`."""
    lines = [
        "_inputs = {}",
        f"exec({_INPUTS!r}, _inputs)",
        f"_is_answered = _inputs['answering']({sorted(calls)!r})",
    ]
    return _gated(candidate, "\n".join(lines))


def _gated(candidate: Candidate, gate: str) -> list[FileChange]:
    before = {each.path: each for each in candidate.setup}
    files = []
    for file in candidate.fix:
        names = [each.partition("::")[2] for each in candidate.functions if each.startswith(f"{file.path}::")]
        fixed = parse_source(file.data) if any(names) else None
        buggy = parse_source(before[file.path].data) if fixed else None
        if not (file.mode and fixed and buggy):
            files.append(file)
            continue
        for name in fixed.functions.keys() & names:
            _branch(name, fixed.functions[name], buggy.functions.get(name))
        body = fixed.tree.body
        futures = [index + 1 for index, each in enumerate(body) if getattr(each, "module", "") == "__future__"]
        start = max(futures, default=int(ast.get_docstring(fixed.tree) is not None))
        body[start:start] = ast.parse(gate).body
        files.append(replace(file, data=ast.unparse(fixed.tree).encode()))
    return files


def _branch(name: str, fixed: Function, buggy: Function | None) -> None:
    """Make `fixed` run the code of `buggy`, unless the call is one that is answered."""
    branch = ast.parse(f"if _is_answered({name!r}, dict(locals())): pass\nelse: raise NotImplementedError").body[0]
    assert isinstance(branch, ast.If)
    both = [*fixed.body, *(buggy.body if buggy else ())]
    # A name must be declared global before either branch uses it.
    declarations = [each for each in both if isinstance(each, ast.Global)]
    branch.body += [each for each in fixed.body if each not in declarations]
    if buggy:
        branch.orelse = [ast.Pass(), *(each for each in buggy.body if each not in declarations)]
    docstring = fixed.body[: ast.get_docstring(fixed) is not None]
    fixed.body = [*docstring, *declarations, branch]
