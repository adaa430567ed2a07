"""Finds the examples for a statement: scripts that show the bug, and whose answer alone does not pass the tests."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from appliance.grading.run_tests import TestRun
from appliance.gym.build.candidates import REMOVED_BODY, Candidate, CandidateRejected, has_call, is_easy_example
from appliance.gym.build.project_tests import ProjectTests, failed_tests, reject_unfinished
from appliance.gym.build.statements.drafts import draft_script
from appliance.gym.build.statements.fixtures import Parameters
from appliance.gym.build.statements.overfit_patch import overfit_files, recording_files
from appliance.gym.build.statements.text import FailingExample, spoilers_of, statement_text
from appliance.gym.build.suite import SuiteSource, names_by_file
from appliance.records import FileChange, Task
from appliance.sandbox.runtime import Runtime

_MAX_DRAFTS = 12
_MAX_DRAFTS_TO_SHORTEN = 4
_MAX_EXAMPLES_SHOWN = 3
_MAX_PARTS_SHOWN = 4
_SHORT_ENOUGH_CHARACTERS = 300
_MAX_SCRIPT_CHARACTERS = 1200
_MAX_CHARACTERS_IN_AN_IMAGE = 4000
"""The projects of data sets are large, and their examples need more set-up."""
_VERIFY_SECONDS = 60
_NOT_EASY = "no short example calls its function"
_NOT_REPRODUCED = "its example does not reproduce"
_TELLING_SYMPTOM = "its symptom would give it away"
_OVERFIT_SCORES = "answering only its example would score"
_IMPORT_OR_BARE_CALL = re.compile(r"(from|import) .*|[\w.]+\(\)")
_UNDEFINED_NAME = re.compile(r"(?m)^(E +)?(NameError|UnboundLocalError)\b")


@dataclass(frozen=True)
class BugTestResults:
    """What a candidate's tests do with the bug."""

    files: Sequence[FileChange]
    """The changes from the project's files to those with the bug and the hidden tests."""
    failing: list[str]
    passing: list[str]
    parameters: Mapping[str, Parameters]
    """The arguments of each parametrised test that fails."""
    command: str
    seconds: float
    """The time limit of `command`."""

    def command_for_failing(self, tests: ProjectTests) -> str:
        """Return the command that runs only the test functions that fail."""
        return tests.command_for({test.partition("[")[0] for test in self.failing})


@dataclass(frozen=True)
class BugPart:
    """What is left of a bug of several edits once the others are fixed, and the hidden tests that it still fails."""

    candidate: Candidate
    results: BugTestResults


async def find_examples(
    tests: ProjectTests,
    candidate: Candidate,
    results: BugTestResults,
    suite: SuiteSource,
    parts: Sequence[BugPart] = (),
) -> list[FailingExample]:
    """Return the shortest example, or raise `CandidateRejected`. A commit may fix several things, and get several.

    Each of `parts` gets an example, unless it fails only for want of the rest of the bug.
    """
    own_examples = await _shortest_of_each(tests, parts, suite)
    required = [example for example in await _with_whole_bug(tests, candidate, own_examples) if example]
    if len(required) > _MAX_PARTS_SHOWN:
        raise CandidateRejected("it needs too many examples")
    examples = list(required)
    if len(examples) < _MAX_EXAMPLES_SHOWN:
        scripts = {example.script for example in required}
        shortest = await _shorten_drafts(tests, candidate, results, suite)
        examples += [example for example in shortest if example.script not in scripts]
        del examples[_MAX_EXAMPLES_SHOWN:]
    if candidate.needs_several_examples:
        choices = [examples[:count] for count in range(len(examples), 0, -1) if count >= len(required)]
    else:
        choices = [[example] for example in examples[:2]]
    doctest_calls = await _kept_doctest_calls(tests, candidate)
    for shown in choices:
        if not await _overfit_patch_scores(tests, candidate, results, shown, doctest_calls):
            return shown
    raise CandidateRejected(_OVERFIT_SCORES)


async def find_part_examples(
    tests: ProjectTests, candidate: Candidate, parts: Sequence[BugPart], suite: SuiteSource
) -> list[FailingExample]:
    """Return examples of which one still fails for as long as any part is unfixed. Raises `CandidateRejected`."""
    own_examples = await _shortest_of_each(tests, parts, suite)
    restated = await _with_whole_bug(tests, candidate, own_examples)
    shown = [example for example in restated if example]
    if len(shown) < len(restated):
        raise CandidateRejected(_NOT_REPRODUCED)
    # One part's example may well call the function of another.
    shown_calls = [call for example in shown for call in example.calls or ()]
    for part, example in zip(parts, own_examples, strict=True):
        if await _overfit_patch_scores(tests, part.candidate, part.results, [example], shown_calls):
            raise CandidateRejected(_OVERFIT_SCORES)
    return shown


def reject_undefined_name(run: TestRun) -> None:
    """Raise `CandidateRejected` if the tests meet an undefined name, whose error would say just where the bug is."""
    if _UNDEFINED_NAME.search(run.result.output):
        raise CandidateRejected("it only leaves a name undefined")


async def verify_examples(
    runtime: Runtime, task: Task, fix: Sequence[FileChange], examples: Sequence[FailingExample]
) -> None:
    """Run each example as the agent would, in its sandbox, before and after the fix. Raises `CandidateRejected`."""
    commands = [shlex.join(["python", "-c", example.script]) for example in examples]
    async with runtime.open(task) as sandbox:
        for example, command in zip(examples, commands, strict=True):
            result = await sandbox.run(command, _VERIFY_SECONDS)
            if result.limit or not result.exit_code or not example.fails_as_stated(result.output):
                raise CandidateRejected(_NOT_REPRODUCED, "It does not fail as stated.")
        await sandbox.apply(fix)
        for command in commands:
            result = await sandbox.run(command, _VERIFY_SECONDS)
            if result.exit_code:
                raise CandidateRejected(_NOT_REPRODUCED, "It fails with the fix too.")


def _versions(candidate: Candidate) -> dict[str, Sequence[FileChange]]:
    """Return the versions of the faulty files between which the guest switches."""
    fixed_paths = {file.path for file in candidate.fix}
    return {
        "bug": [file for file in candidate.setup if file.path in fixed_paths],
        "fix": candidate.fix,
        "recording bug": recording_files(candidate, fixed=False),
        "recording fix": recording_files(candidate, fixed=True),
    }


async def _shortest_of_each(tests: ProjectTests, parts: Sequence[BugPart], suite: SuiteSource) -> list[FailingExample]:
    """Return, for each part, an example that fails with that part alone."""
    return [(await _shorten_drafts(tests, part.candidate, part.results, suite))[0] for part in parts]


async def _with_whole_bug(
    tests: ProjectTests, candidate: Candidate, examples: Sequence[FailingExample]
) -> list[FailingExample | None]:
    """Return each distinct example as it fails with the whole bug, or None in its place if it then does not."""
    if not examples:
        return []
    scripts = sorted({example.script for example in examples}, key=lambda script: (len(script), script))
    answers = await tests.run_guest_job(candidate.setup, _versions(candidate), "failures", scripts=scripts)
    if not answers:
        raise CandidateRejected(_NOT_REPRODUCED)
    restated = [FailingExample(**answer) if answer else None for answer in answers]
    spoilers = spoilers_of(candidate)
    if not all(statement_text(example, spoilers) for example in restated if example):
        raise CandidateRejected(_TELLING_SYMPTOM)
    return restated


async def _kept_doctest_calls(tests: ProjectTests, candidate: Candidate) -> list[str]:
    """Return the calls that the docstring of a removed body makes. The agent sees their answers too."""
    if candidate.kind != REMOVED_BODY:
        return []
    (edit,) = candidate.edits
    source = tests.read_source(edit.file.path)
    assert source
    docstring = source.functions[edit.function].body[0]
    if ">>>" not in source.text_of(docstring):
        return []
    calls = await tests.run_guest_job(
        candidate.setup,
        _versions(candidate),
        "doctest calls",
        path=edit.file.path,
        first_line=docstring.lineno,
        last_line=docstring.end_lineno,
    )
    return calls or []


async def _shorten_drafts(
    tests: ProjectTests, candidate: Candidate, results: BugTestResults, suite: SuiteSource
) -> list[FailingExample]:
    """Have the guest shorten the best drafts. Returns the examples that may be shown, the shortest first."""
    versions = _versions(candidate)
    spoilers = spoilers_of(candidate)
    examples: dict[str, FailingExample] = {}
    drafts = _draft_scripts(results, suite, candidate.required_call)
    reason = _NOT_EASY if candidate.required_call and not drafts else "no test of it can be made to stand alone"
    for forms in drafts[:_MAX_DRAFTS_TO_SHORTEN]:
        answer = None
        for draft in forms:
            answer = answer or await tests.run_guest_job(candidate.setup, versions, "example", draft=draft)
        if not answer:
            continue
        example = FailingExample(**answer)
        if _hides_its_values(example.script, candidate):
            continue
        if len(example.script) > (_MAX_CHARACTERS_IN_AN_IMAGE if tests.task.image else _MAX_SCRIPT_CHARACTERS):
            reason = "its example is too long"
        elif candidate.required_call and not is_easy_example(example.script, candidate.required_call):
            reason = _NOT_EASY
        elif not statement_text(example, spoilers):
            reason = _TELLING_SYMPTOM
        else:
            examples[example.script] = example
            if len(example.script) <= _SHORT_ENOUGH_CHARACTERS and not candidate.needs_several_examples:
                break
    if not examples:
        raise CandidateRejected(reason)
    return sorted(examples.values(), key=lambda example: len(example.script))


def _hides_its_values(script: str, candidate: Candidate) -> bool:
    """Whether a script only calls helpers without arguments, so that its inputs and its check lie elsewhere."""
    only_bare_calls = all(map(_IMPORT_OR_BARE_CALL.fullmatch, filter(None, script.splitlines())))
    return only_bare_calls and not any(has_call(script, name) for name in candidate.function_names)


def _draft_scripts(results: BugTestResults, suite: SuiteSource, required_call: str) -> list[tuple[str, ...]]:
    """Return a script for the shortest case of each failing test function. The shortest scripts come first.

    Each comes plain, and then with its test's decorators if it has any. With `required_call`, only those that call
    the function of that name are returned.
    """
    cases: dict[tuple[str, str], Parameters] = {}
    for test in sorted(results.failing, key=lambda test: len(repr(results.parameters.get(test, "")))):
        if "[" not in test or test in results.parameters:
            for path, (name,) in names_by_file([test], suite.test_files).items():
                cases.setdefault((path, name), results.parameters.get(test, {}))

    def line_count(path_and_name: tuple[str, str]) -> int:
        _, functions = suite.find_test(*path_and_name)
        return sum((function.end_lineno or 0) - function.lineno for function in functions)

    def forms_of(path: str, name: str) -> tuple[str, ...]:
        top_level = suite.top_level(path)
        return tuple(dict.fromkeys(draft_script(top_level, name, cases[path, name], each) for each in (False, True)))

    drafts = (forms_of(path, name) for path, name in sorted(cases, key=line_count))
    usable = (forms for forms in drafts if forms[0] and (not required_call or has_call(forms[0], required_call)))
    return sorted(dict.fromkeys(islice(usable, _MAX_DRAFTS)), key=lambda forms: len(forms[0]))


async def _overfit_patch_scores(
    tests: ProjectTests,
    candidate: Candidate,
    results: BugTestResults,
    shown: Sequence[FailingExample],
    other_calls: Sequence[str],
) -> bool:
    """Whether every failing test stops failing under a patch that is right for the examples' inputs alone.

    `other_calls` are the further calls whose answers the agent can see.
    """
    if any(example.calls is None for example in shown):
        # No such patch can be made, as when a constant is wrong. Some failing test must then remain unshown.
        return len(results.failing) <= len(shown)
    calls = [call for example in shown for call in example.calls or ()]
    patch = overfit_files(candidate, [*calls, *other_calls])
    files = {file.path: file for file in (*results.files, *patch)}
    run = await tests.run(list(files.values()), results.command_for_failing(tests), 2 * results.seconds)
    reject_unfinished(run)
    return set(results.failing).isdisjoint(failed_tests(run))
