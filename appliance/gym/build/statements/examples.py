"""Finds the examples for a statement: scripts that show the bug, and whose answer alone does not pass the tests."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from appliance.gym.build.candidates import Candidate, Unfit
from appliance.gym.build.drafts import Parameters, draft
from appliance.gym.build.easy import is_called_in, leads_to
from appliance.gym.build.hide_tests import by_file
from appliance.gym.build.overfit_patch import answering, recording
from appliance.gym.build.project_tests import ProjectTests, tests_with
from appliance.gym.build.statements import Example, secrets_of, statement
from appliance.gym.build.suite import Suite
from appliance.records import FileChange, Task
from appliance.sandbox.runtime import Runtime

_MOST_DRAFTS, _MOST_REDUCED, _MOST_SHOWN = 12, 4, 3
_SHORT_ENOUGH, _LONGEST = 300, 1200
"""Characters of a script."""
_PROOF_SECONDS = 60
_NOT_EASY = "no short example calls its function"


@dataclass(frozen=True)
class Failures:
    """What a candidate's tests do with the bug."""

    files: Sequence[FileChange]
    """From the project's files to those with the bug and the hidden tests."""
    failing: list[str]
    passing: list[str]
    parameters: Mapping[str, Parameters]
    command: str
    seconds: float
    """The time limit of `command`."""


async def examples_of(bench: ProjectTests, candidate: Candidate, failures: Failures, suite: Suite) -> list[Example]:
    """The shortest example. A real commit may fix several things, so it may get several. Raises `Unfit`."""
    examples = await _reduced(bench, candidate, failures, suite)
    if candidate.new_tests:
        choices = [examples[:count] for count in range(min(len(examples), _MOST_SHOWN), 0, -1)]
    else:
        choices = [[each] for each in examples[:2]]
    for shown in choices:
        if not await _answer_scores(bench, candidate, failures, shown):
            return shown
    raise Unfit("answering only its example would score")


async def prove(runtime: Runtime, task: Task, fix: Sequence[FileChange], examples: Sequence[Example]) -> None:
    """Run each example as the agent would, in the agent's sandbox, before and after the fix. Raises `Unfit`."""
    commands = [shlex.join(["python", "-c", each.script]) for each in examples]
    async with runtime.open(task) as sandbox:
        for example, command in zip(examples, commands, strict=True):
            done = await sandbox.run(command, _PROOF_SECONDS)
            if done.limit or not done.exit_code or not example.fails_as_stated(done.output):
                raise Unfit("its example does not reproduce", "It does not fail as stated.")
        await sandbox.apply(fix)
        for command in commands:
            if (await sandbox.run(command, _PROOF_SECONDS)).exit_code:
                raise Unfit("its example does not reproduce", "It fails with the fix too.")


async def _reduced(bench: ProjectTests, candidate: Candidate, failures: Failures, suite: Suite) -> list[Example]:
    """The examples that may be shown, the shortest first."""
    fixed = {each.path for each in candidate.fix}
    versions = {
        "bug": [each for each in candidate.setup if each.path in fixed],
        "fix": candidate.fix,
        "recording bug": recording(candidate, fixed=False),
        "recording fix": recording(candidate, fixed=True),
    }
    secrets = secrets_of(candidate)
    examples: dict[str, Example] = {}
    drafts = _drafts(failures, suite, candidate.example_calls)
    reason = _NOT_EASY if candidate.example_calls and not drafts else "no test of it can be made to stand alone"
    for script in drafts[:_MOST_REDUCED]:
        answer = await bench.ask_guest(candidate.setup, versions, "example", draft=script)
        if not answer:
            continue
        example = Example(**answer)
        if len(example.script) > _LONGEST:
            reason = "its example is too long"
        elif candidate.example_calls and not leads_to(example.script, candidate.example_calls):
            reason = _NOT_EASY
        elif not statement(example, secrets):
            reason = "its symptom would give it away"
        else:
            examples[example.script] = example
            if len(example.script) <= _SHORT_ENOUGH and not candidate.new_tests:
                break
    if not examples:
        raise Unfit(reason)
    return sorted(examples.values(), key=lambda each: len(each.script))


def _drafts(failures: Failures, suite: Suite, calling: str) -> list[str]:
    """One for each failing test function, of its shortest case. The shortest come first.

    With `calling`, only those that call the function of that name.
    """
    cases: dict[tuple[str, str], Parameters] = {}
    for test in sorted(failures.failing, key=lambda each: len(repr(failures.parameters.get(each, "")))):
        if "[" not in test or test in failures.parameters:
            for path, (name,) in by_file([test], suite.files).items():
                cases.setdefault((path, name), failures.parameters.get(test, {}))

    def lines(test: tuple[str, str]) -> int:
        functions = suite.definitions(*test)[1]
        return sum((each.end_lineno or 0) - each.lineno for each in functions)

    scripts = (draft(suite.top_level(path), name, cases[path, name]) for path, name in sorted(cases, key=lines))
    usable = (each for each in scripts if each and (not calling or is_called_in(each, calling)))
    return sorted(dict.fromkeys(islice(usable, _MOST_DRAFTS)), key=len)


async def _answer_scores(
    bench: ProjectTests, candidate: Candidate, failures: Failures, shown: Sequence[Example]
) -> bool:
    """Whether none of the failing tests still fails under a patch that is right for the examples' inputs alone."""
    if any(each.calls is None for each in shown):
        # No such patch can be made, as when a constant is wrong. Some failing test must then remain unshown.
        return len(failures.failing) <= len(shown)
    patch = answering(candidate, [call for each in shown for call in each.calls or ()])
    files = {each.path: each for each in (*failures.files, *patch)}
    command = bench.command({test.partition("[")[0] for test in failures.failing})
    run = await bench.run(list(files.values()), command, 2 * failures.seconds)
    if run.result.limit or run.cut_short:
        raise Unfit("its tests hang or crash")
    return set(failures.failing).isdisjoint(tests_with(run, "failed", "error"))
