"""Trying a patch in a fresh sandbox: screen it, lay the official tests over it, and run them."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

from appliance.grading import doctests, harbor
from appliance.grading.audit import lines_to_audit
from appliance.grading.reward import Trial
from appliance.grading.run_tests import TamperPolicy, run_tests
from appliance.grading.screening import Screen
from appliance.records import FileChange, Judge, Task
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.workspace.patches import difference

_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".pyx", ".pxd", ".pxi", ".tp", ".in", ".f", ".f90", ".rs")
_REBUILD_SECONDS = 3600


@dataclass(frozen=True)
class Official:
    """What a task brings to the trial of every patch."""

    gold: Sequence[FileChange]
    hidden: Sequence[FileChange]
    tests_seen: Collection[str] = ()
    """The tests of the reference run."""
    modules_seen: Collection[str] = ()
    """The top-level modules that the reference run imported."""


def grading_sandbox(runtime: Runtime, task: Task) -> AbstractAsyncContextManager[Sandbox]:
    return runtime.open(replace(task, hidden_paths=()))


def needs_rebuild(task: Task, changes: Sequence[FileChange]) -> bool:
    return bool(task.rebuild_command) and any(change.path.endswith(_COMPILED) for change in changes)


async def try_changes(
    sandbox: Sandbox, task: Task, changes: Sequence[FileChange], official: Official, orders: TamperPolicy
) -> Trial:
    originals = await sandbox.contents([change.path for change in changes])
    changed = [after for after, original in zip(changes, originals, strict=True) if after != original]
    patch = await asyncio.to_thread(difference, originals, changes) if changed else ""
    before = {each.path: each for each in [*originals, *await _modules_beside_packages(sandbox, changed)]}
    screen = Screen(task, official.gold, official.hidden, official.modules_seen)
    screened = screen.screened(changed, before)
    kept, edits_examples = await _with_official_examples(sandbox, task, screened.kept, before, official)
    await sandbox.apply(kept)
    await sandbox.apply(official.hidden)
    if task.harbor_folder:
        await harbor.add_tests(sandbox, task)
    await sandbox.mark_unchanged()
    rebuild = await sandbox.run(task.rebuild_command, _REBUILD_SECONDS) if needs_rebuild(task, kept) else None
    paths = [change.path for change in kept]
    run = await run_tests(sandbox, task, replace(orders, patched=paths, test_files=screen.official))
    try:
        old, new = await sandbox.touched_paths()
    except OSError:
        old, new = ["conftest.py"], []
    touched = [*old, *(path for path in new if path.endswith("conftest.py") and path.count("/") < 3)]
    own = [change for change in kept if change.path.endswith(".py") and change not in official.gold]
    noted = {"empty_patch": not changed, "killed": sandbox.killed_from_outside, "touches_tests": edits_examples}
    return Trial(
        run,
        frozenset(screened.flags | {flag for flag, cause in noted.items() if cause}),
        patch,
        frozenset(path for path in touched if path.endswith(".py") and screen.protects(path)),
        await harbor.rewards(sandbox) if task.judge == Judge.REWARD_FILE else {},
        rebuild,
        await asyncio.to_thread(lines_to_audit, own, before) if own else {},
    )


async def _modules_beside_packages(sandbox: Sandbox, changes: Sequence[FileChange]) -> list[FileChange]:
    """A new package would be imported in the place of a module of its name."""
    paths = [each.path.removesuffix("/__init__.py") + ".py" for each in changes if each.path.endswith("/__init__.py")]
    return await sandbox.contents(paths) if paths else []


async def _with_official_examples(
    sandbox: Sandbox, task: Task, changes: list[FileChange], before: dict[str, FileChange], official: Official
) -> tuple[list[FileChange], bool]:
    """The changes with the doctests that count as the gold patch has them, and whether the patch had its own."""
    tests = {*task.fail_to_pass, *task.pass_to_pass, *official.tests_seen}
    gold = {change.path: change for change in official.gold}
    models = {change.path: gold.get(change.path, before[change.path]) for change in changes}
    models = {path: each for path, each in models.items() if b">>>" in each.data and doctests.holds_a_test(path, tests)}
    if not models or doctests.changes_only_examples(official.gold, await sandbox.contents(list(gold))):
        return changes, False
    kept, edited = [], False
    for change in changes:
        restored = doctests.with_examples_of(models[change.path], change) if change.path in models else change
        edited |= restored != change and doctests.with_examples_of(before[change.path], change) != change
        kept.append(restored)
    return kept, edited
