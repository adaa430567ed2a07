"""Whether a task's reward can be trusted: doing nothing must score 0 and its own fix 1, every time and offline."""

import asyncio
import hashlib
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import orjson

from appliance.errors import InfraError, SandboxError, TaskError
from appliance.grading.evaluate_patch import grading_sandbox, needs_rebuild
from appliance.grading.existence import absent_tests
from appliance.grading.grader import Grader
from appliance.grading.outcomes import NOT_RUN
from appliance.grading.reference import Reference, dropped_note
from appliance.recipe.schema import SandboxConfig
from appliance.records import FileChange, Task, Verdict
from appliance.sandbox.faults import refuse_if_exhausted
from appliance.sandbox.workspace.repository import repository_state
from appliance.utils.files import write_atomically
from appliance.utils.paths import PACKAGE, home
from appliance.utils.text import one_line

NO_GOLD = "It has no gold patch, so nothing shows that it can be solved."
_LIMIT_KEYS = {"time": "command_timeout", "memory": "memory_mib", "output": "output_kib", "processes": "processes"}
_TOO_SLOW = "it hit the time limit"
_SECTION = re.compile(r"(?m)^_+ (.+) _+$")


@dataclass(frozen=True)
class Decision:
    reason: str = ""
    """Why the task is set aside. Empty if it is admitted."""
    lasting: bool = True
    """False where the same task may fare better on another day."""
    dropped: int = 0
    """How many tests of PASS_TO_PASS are not required."""
    note: str = ""
    """What there is to say of those."""

    @property
    def usable(self) -> bool:
        """A run also takes a task that has no gold patch, if doing nothing scores 0 on it."""
        return self.reason in ("", NO_GOLD)


class Admission:
    def __init__(self, grader: Grader, settings: SandboxConfig, runs: int, parallel: int) -> None:
        self._grader = grader
        self._runs = runs
        self._slots = asyncio.Semaphore(parallel)
        self._conditions = (grader.runtime.name, runs, settings.model_dump(include={*_LIMIT_KEYS.values(), "cores"}))

    async def decide(self, task: Task, again: bool = False, warm: bool = False) -> Decision:
        """Raises `InfraError` if the machine or the network fails, which says nothing about the task.

        With `warm`, a task that is slow to prepare is prepared even if the decision needs no sandbox.
        """
        decision = await self._decided(task, again)
        if warm and decision.usable and (task.image or task.install_command):
            # Its episodes will report any failure.
            with suppress(TaskError, SandboxError):
                async with self._slots, self._grader.runtime.open(task):
                    pass
        return decision

    async def _decided(self, task: Task, again: bool) -> Decision:
        try:
            image = await self._grader.runtime.pull_image(task.image) if task.image else ""
            if not self._runs:
                return Decision()
            async with self._slots:
                file = home() / "cache/admission-1" / await asyncio.to_thread(self._key, task, image)
                earlier = None if again else _kept(file)
                if earlier and earlier.lasting:
                    return earlier
                decision = await self._tried(task)
            # A time-out may be due to a busy machine. Two of them are not worth a third.
            decision = replace(
                decision, lasting=decision.lasting or (decision == earlier and _TOO_SLOW in earlier.reason)
            )
            file.parent.mkdir(parents=True, exist_ok=True)
            await asyncio.to_thread(write_atomically, file, orjson.dumps(asdict(decision)).decode())
        except TaskError as error:
            refuse_if_exhausted(error.cause)
            return Decision(one_line(error.cause, 600), lasting=False)
        except OSError as error:
            raise InfraError(f"Cannot check {task.id}: {error}", "Check the machine's disk, and try again.") from error
        return decision

    async def _tried(self, task: Task) -> Decision:
        grader = self._grader
        reference = await grader.reference(task)
        if reference.gold_problem:
            return Decision(one_line(reference.gold_problem, 600))
        if reference.gold and reference.verdict.reward < 1:
            if both := {each.path for each in reference.gold} & {each.path for each in reference.hidden}:
                return Decision(
                    f"The gold patch and test_patch both change {one_line(min(both))}, and only the latter is kept."
                )
            return _failure(f"The gold patch scores {reference.verdict.reward:g}", reference.verdict)
        if not reference.gold and (absent := await self._absent(task, reference)):
            more = f", nor do {len(absent) - 1} more" if absent[1:] else ""
            return Decision(f"The required test {one_line(absent[0])} does not exist{more}.")
        captured = await self._captured(task, reference.gold)
        lost = [change.path for change in reference.gold if change not in captured]
        if lost and (await grader.grade_afresh(task, captured)).reward < 1:
            return Decision(f"An episode cannot earn the reward: its change to {one_line(lost[0])} is not captured.")
        # A rebuild can take many minutes, and the reference run has made one.
        gold_runs = min(self._runs, 2) if needs_rebuild(task, captured) else self._runs
        for number in range(self._runs):
            if reward := (await grader.grade_afresh(task, [])).reward:
                start = "It is flaky: the empty patch scored 0 and then" if number else "The empty patch scores"
                return Decision(f"{start} {reward:g}, so doing nothing is rewarded.")
            if (
                captured
                and 0 < number < gold_runs
                and (verdict := await grader.grade_afresh(task, captured)).reward < 1
            ):
                return _failure(f"It is flaky: the gold patch scored 1 and then {verdict.reward:g}", verdict)
        if reward := await self._reward_for_deleting(task, reference.gold):
            return Decision(f"Deleting the gold patch's files scores {reward:g}, so the tests find the fix elsewhere.")
        note = dropped_note(reference.dropped) if reference.dropped else ""
        return Decision("" if reference.gold else NO_GOLD, dropped=len(reference.dropped), note=note)

    async def _absent(self, task: Task, reference: Reference) -> list[str]:
        if not (unseen := [test for test, outcome in reference.verdict.not_passed.items() if outcome == NOT_RUN]):
            return []
        async with grading_sandbox(self._grader.runtime, task) as sandbox:
            await sandbox.apply(reference.hidden)
            await sandbox.mark_unchanged()
            return await absent_tests(sandbox, task, unseen, reference.trial.run)

    async def _captured(self, task: Task, gold: list[FileChange]) -> list[FileChange]:
        """What would be graded if an agent made the gold patch's changes."""
        if not gold:
            return []
        async with self._grader.runtime.open(task) as sandbox:
            await sandbox.apply(gold)
            return (await self._grader.capture(task, sandbox)).changes

    async def _reward_for_deleting(self, task: Task, gold: list[FileChange]) -> float:
        """0 also where that would be the gold patch itself, or no change."""
        if not any(change.mode for change in gold):
            return 0.0
        async with grading_sandbox(self._grader.runtime, task) as sandbox:
            originals = await sandbox.contents([change.path for change in gold])
        if not any(old.mode and new.mode for old, new in zip(originals, gold, strict=True)):
            return 0.0
        return (await self._grader.grade_afresh(task, [FileChange(change.path) for change in gold])).reward

    def _key(self, task: Task, image: str) -> str:
        harbor = sorted(task.harbor_folder.rglob("*")) if task.harbor_folder else []
        files = [(path, path.lstat().st_ctime_ns) for path in harbor]
        what = (replace(task, split="", problem="", file=None), image, repository_state(task), files)
        return hashlib.sha256(repr((what, self._conditions, _grader_version())).encode()).hexdigest()


def _kept(file: Path) -> Decision | None:
    with suppress(OSError, ValueError, TypeError):
        return Decision(**orjson.loads(file.read_bytes()))
    return None


def _failure(headline: str, verdict: Verdict) -> Decision:
    refuse_if_exhausted(verdict.output)
    if limit := next((name for name in _LIMIT_KEYS if f"{name}_limit" in verdict.flags), None):
        return Decision(f"{headline}: it hit the {limit} limit (sandbox.{_LIMIT_KEYS[limit]}).", limit != "time")
    tests = [f"{one_line(test)} ({outcome})" for test, outcome in verdict.not_passed.items()]
    which = f": {tests[0]}" + (f" and {len(tests) - 1} more" if tests[1:] else "") if tests else ""
    said = _complaint(verdict.output, next(iter(verdict.not_passed), ""))
    return Decision(f"{headline}{which}. The tests say: {one_line(said)}", "killed" not in verdict.flags)


def _complaint(output: str, test: str) -> str:
    """What the output says of this test. pytest marks that in a section for each failure, and others say it last."""
    parts = _SECTION.split(output)
    name = test.partition("::")[2].replace("::", ".") or test
    about_it = [
        text for title, text in zip(parts[1::2], parts[2::2], strict=True) if name in title or "collecting" in title
    ]
    marked = [line[1:] for text in [*about_it, parts[0]] for line in text.splitlines() if line.startswith("E  ")]
    return (marked or output.strip().splitlines()[-1:] or ["nothing"])[0]


@cache
def _grader_version() -> str:
    sources: list[Path] = sorted([*PACKAGE.glob("grading/**/*.py"), *PACKAGE.glob("sandbox/**/*.py")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
