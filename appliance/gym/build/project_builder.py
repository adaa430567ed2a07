"""Tries one project's candidates until it has its tasks, and says how the work goes."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from appliance.errors import SandboxError, first_cause
from appliance.gym.build.candidates import Candidate, Unfit
from appliance.gym.build.injected import easy_injected, injected, sites
from appliance.gym.build.journal import Journal, Outcome
from appliance.gym.build.llm_writer import LLMBugWriter
from appliance.gym.build.mined import candidate_of, commits
from appliance.gym.build.project import Project
from appliance.gym.build.validator import CandidateValidator

SOURCES = ("history", "model", "injected")
"""In the order in which they are tried. Each has an equal share of the limit, and the last takes what is left."""
_GIVE_UP_AFTER = {"history": 40, "model": 20, "injected": 200}
_MODEL_TRIES_IN_A_FUNCTION = 3

_Lead = tuple[str, Callable[[], Awaitable[Candidate]]]
"""A name for the journal, and the work of making the candidate, which a resumed build is spared."""


class Pace:
    """Estimates the time left from the tasks that this command has made so far."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self.made = 0

    def left(self, tasks: int) -> str:
        if not self.made or tasks <= 0:
            return ""
        minutes = math.ceil((time.monotonic() - self._began) / self.made * tasks / 60)
        return f"ETA {minutes} min." if minutes < 120 else f"ETA {minutes / 60:.1f} h."


@dataclass(frozen=True)
class Filling:
    """The work on one project."""

    project: Project
    journal: Journal
    trials: CandidateValidator
    author: LLMBugWriter | None
    limit: int
    later: int
    """How many tasks the projects after this one still need."""
    pace: Pace
    tell: Callable[[str], None]
    only_easy: bool

    async def run(self, sources: Sequence[str], jobs: int) -> None:
        order = [source for source in SOURCES if source in sources]
        for source in order:
            others = len(self.journal.rows()) - len(self.journal.rows(source))
            share = self.limit if source == order[-1] else math.ceil(self.limit / len(order))
            try:
                await self._fill(source, min(share, self.limit - others), jobs)
            except ExceptionGroup as errors:
                raise first_cause(errors) from None

    async def _fill(self, source: str, share: int, jobs: int) -> None:
        """Try one source's candidates, several at once, until it has its share or has stopped yielding."""
        leads = self._leads(source)
        running: dict[asyncio.Task[None], str] = {}
        async with asyncio.TaskGroup() as tasks:
            while (wanted := self._wanted(source, share)) or running:
                if len(running) < min(jobs, wanted) and (lead := next(leads, None)):
                    if lead[0] not in self.journal.outcomes and lead[0] not in running.values():
                        running[tasks.create_task(self._try(source, *lead))] = lead[0]
                elif running:
                    done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    running = {task: name for task, name in running.items() if task not in done}
                else:
                    break

    def _leads(self, source: str) -> Iterator[_Lead]:
        folder, bench, survey = self.project.folder, self.trials.bench, self.trials.survey
        if source == "history":
            for commit in commits(folder) if self.project.has_history else ():
                yield commit.name, partial(asyncio.to_thread, candidate_of, commit, folder, bench)
        elif source == "injected":
            made = easy_injected(bench, survey) if self.only_easy else injected(sites(bench, survey))
            yield from ((each.name, partial(_ready, each)) for each in made)
        elif self.author:
            for number, site in itertools.product(range(_MODEL_TRIES_IN_A_FUNCTION), sites(bench, survey)):
                yield f"{self.author.model} {number} {site.file.path}::{site.name}", partial(self.author.bug, site)

    def _wanted(self, source: str, share: int) -> int:
        found = [bool(each.row) for each in self.journal.outcomes.values() if each.origin == source]
        most = _GIVE_UP_AFTER[source]
        return 0 if len(found) >= most and not any(found[-most:]) else max(0, share - sum(found))

    async def _try(self, source: str, name: str, make: Callable[[], Awaitable[Candidate]]) -> None:
        try:
            outcome = Outcome(name, source, *await self.trials.row(await make()))
        except Unfit as unfit:
            outcome = Outcome(name, source, {}, [], *unfit.args)
        except SandboxError as error:
            raise SandboxError(error.cause, "The same command goes on where this one stopped.") from error
        self.journal.add(outcome)
        self.pace.made += bool(outcome.row)
        count = len(self.journal.rows())
        news = f"admitted ({outcome.row['bug']})." if outcome.row else f"left out: {outcome.reason}."
        parts = [f"{count}/{self.limit}", name, news, outcome.detail, self.pace.left(self.limit - count + self.later)]
        self.tell(" ".join(filter(None, parts)))


async def _ready(candidate: Candidate) -> Candidate:
    return candidate
