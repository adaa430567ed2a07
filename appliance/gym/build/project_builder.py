"""Tries one project's candidates until it has its tasks, and reports the progress."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from appliance.errors import SandboxError, first_cause
from appliance.gym.build.candidates import Candidate, CandidateRejected
from appliance.gym.build.folder import BuildJournal, CandidateOutcome
from appliance.gym.build.project import Project
from appliance.gym.build.sources.history import commit_candidate, fix_commits
from appliance.gym.build.sources.injected import covered_functions, easy_candidates, injected_candidates
from appliance.gym.build.sources.model import LLMBugWriter
from appliance.gym.build.validator import CandidateValidator

SOURCES = ("history", "model", "injected")
"""The sources in the order in which they are tried. Each has an equal share of the limit, and the last the rest."""
_MAX_REJECTIONS_IN_A_ROW = {"history": 40, "model": 20, "injected": 200}
_MODEL_TRIES_PER_FUNCTION = 3


class _LazyCandidate(NamedTuple):
    """A candidate's name in the journal, and the work of making it, which a resumed build is spared."""

    name: str
    make: Callable[[], Awaitable[Candidate]]


class TimeEstimate:
    """An estimate of the time left, from the rate at which this command has made tasks so far."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._tasks_made = 0

    def count_task(self) -> None:
        self._tasks_made += 1

    def describe(self, tasks_left: int) -> str:
        """Return the estimate as a sentence, or nothing if there is none."""
        if not self._tasks_made or tasks_left <= 0:
            return ""
        seconds_per_task = (time.monotonic() - self._start) / self._tasks_made
        minutes = math.ceil(seconds_per_task * tasks_left / 60)
        return f"ETA {minutes} min." if minutes < 120 else f"ETA {minutes / 60:.1f} h."


@dataclass(frozen=True)
class ProjectBuilder:
    """The loop that draws one project's candidates from each source, validates them, and records the outcomes."""

    project: Project
    journal: BuildJournal
    validator: CandidateValidator
    bug_writer: LLMBugWriter | None
    limit: int
    later_tasks: int
    """How many tasks the projects after this one still need."""
    estimate: TimeEstimate
    tell: Callable[[str], None]
    only_easy: bool

    async def run(self, sources: Sequence[str], jobs: int) -> None:
        in_order = [source for source in SOURCES if source in sources]
        for source in in_order:
            from_other_sources = len(self.journal.rows()) - len(self.journal.rows(source))
            share = self.limit if source == in_order[-1] else math.ceil(self.limit / len(in_order))
            try:
                await self._run_source(source, min(share, self.limit - from_other_sources), jobs)
            except ExceptionGroup as errors:
                raise first_cause(errors) from None

    async def _run_source(self, source: str, share: int, jobs: int) -> None:
        """Try one source's candidates, several at once, until it has its share or has stopped yielding tasks."""
        candidates = self._candidates(source)
        running: dict[asyncio.Task[None], str] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                has_room = len(running) < min(jobs, self._tasks_wanted(source, share))
                candidate = next(candidates, None) if has_room else None
                if candidate:
                    if candidate.name not in self.journal.outcomes and candidate.name not in running.values():
                        running[tasks.create_task(self._try_candidate(source, candidate))] = candidate.name
                elif running:
                    done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    running = {task: name for task, name in running.items() if task not in done}
                else:
                    break

    def _candidates(self, source: str) -> Iterator[_LazyCandidate]:
        by_source = {"history": self._from_history, "model": self._from_model, "injected": self._from_injector}
        return by_source[source]()

    def _from_history(self) -> Iterator[_LazyCandidate]:
        if not self.project.has_history:
            return
        for commit in fix_commits(self.project.folder):
            make = partial(asyncio.to_thread, commit_candidate, commit, self.project.folder, self.validator.tests)
            yield _LazyCandidate(commit.name, make)

    def _from_model(self) -> Iterator[_LazyCandidate]:
        if not self.bug_writer:
            return
        functions = covered_functions(self.validator.tests, self.validator.survey)
        for attempt, function in itertools.product(range(_MODEL_TRIES_PER_FUNCTION), functions):
            name = f"{self.bug_writer.model} {attempt} {function.file.path}::{function.name}"
            yield _LazyCandidate(name, partial(self.bug_writer.write_bug, function))

    def _from_injector(self) -> Iterator[_LazyCandidate]:
        if self.only_easy:
            candidates = easy_candidates(self.validator.tests, self.validator.survey)
        else:
            candidates = injected_candidates(covered_functions(self.validator.tests, self.validator.survey))
        for candidate in candidates:
            yield _LazyCandidate(candidate.name, partial(_as_awaitable, candidate))

    def _tasks_wanted(self, source: str, share: int) -> int:
        """Return how many more tasks to make from a source: none once too many in a row have been rejected."""
        admitted = [bool(outcome.row) for outcome in self.journal.outcomes.values() if outcome.origin == source]
        patience = _MAX_REJECTIONS_IN_A_ROW[source]
        if len(admitted) >= patience and not any(admitted[-patience:]):
            return 0
        return max(0, share - sum(admitted))

    async def _try_candidate(self, source: str, candidate: _LazyCandidate) -> None:
        try:
            row, duplicate_keys = await self.validator.validate(await candidate.make())
            outcome = CandidateOutcome(candidate.name, source, row=row, marks=duplicate_keys)
        except CandidateRejected as rejection:
            outcome = CandidateOutcome(candidate.name, source, reason=rejection.reason, detail=rejection.detail)
        except SandboxError as error:
            raise SandboxError(error.cause, "The same command goes on where this one stopped.") from error
        self.journal.add_outcome(outcome)
        if outcome.row:
            self.estimate.count_task()
        self._report(outcome)

    def _report(self, outcome: CandidateOutcome) -> None:
        count = len(self.journal.rows())
        verdict = f"admitted ({outcome.row['bug']})." if outcome.row else f"left out: {outcome.reason}."
        time_left = self.estimate.describe(self.limit - count + self.later_tasks)
        parts = [f"{count}/{self.limit}", outcome.name, verdict, outcome.detail, time_left]
        self.tell(" ".join(filter(None, parts)))


async def _as_awaitable(candidate: Candidate) -> Candidate:
    return candidate
