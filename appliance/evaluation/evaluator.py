"""An evaluation from its recipe to its result. The same call again plays only what is missing."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from appliance.agents.attempt import Agent, chosen_agent
from appliance.agents.programs.agent import Runner, program_runner, showing
from appliance.agents.programs.folder import program_folder
from appliance.agents.programs.program import Program
from appliance.errors import InfraError, UserError, first_cause
from appliance.evaluation.conditions import MODEL, score_conditions
from appliance.evaluation.folder import (
    EvalDescription,
    default_folder,
    described,
    evaluation_folder,
    evaluations_home,
    open_evaluation,
)
from appliance.evaluation.migration import upgraded
from appliance.evaluation.playing import Playing, admitted
from appliance.evaluation.policies import Served, served_endpoint, served_gold, served_weights
from appliance.evaluation.results import EvalResult, missing_samples, result_of, set_aside
from appliance.evaluation.target import EvalTarget
from appliance.evaluation.task_digests import task_digests
from appliance.evaluation.trained import TrainingOverlap, leave_out, trained_among
from appliance.grading.admission import Admission
from appliance.grading.grader import Grader
from appliance.health.disk import DiskMonitor
from appliance.recipe.schema import Recipe
from appliance.records import RunState, Task
from appliance.rollout.episode import EpisodeRunner
from appliance.sandbox.create import cores_of
from appliance.sandbox.image_estimate import runtime_for
from appliance.sandbox.runtime import Runtime
from appliance.sandbox.scratch import scratch_folder
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.trainers.base import recipe_notes
from appliance.utils.files import write_atomically
from appliance.utils.progress import Progress


@dataclass
class Evaluation:
    recipe: Recipe
    subject: EvalTarget
    tasks: Sequence[Task]
    progress: Progress
    tell: Callable[[str], None]
    key: str = field(default="", repr=False)
    transcripts_in: Path | None = None
    """Where its folder is to lie, if it is to keep each episode's transcript."""
    _unchecked: dict[str, str] = field(default_factory=dict)

    async def run(self, name: str | None, notes: Sequence[str]) -> EvalResult:
        run = None if self.transcripts_in else self.subject.run
        trained = trained_among(self.tasks, self.recipe, run) if run else TrainingOverlap()
        digests = task_digests(self.tasks)
        conditions = score_conditions(self.recipe, digests) | {MODEL: self.subject.identity}
        description = described(self.subject, conditions, self.tasks, self.recipe.eval.samples)
        upgrade = partial(upgraded, conditions, self.recipe, self.subject, self.tasks)
        place = self.transcripts_in or evaluations_home()
        if name is None:
            folder = default_folder(place, description, upgrade)
        else:
            folder = RunFolder(place / evaluation_folder(name).name)
        with open_evaluation(folder, description, digests, upgrade) as store:
            leave_out(store, trained.left_out)
            tasks = [task for task in self.tasks if task.id not in trained.left_out]
            notes = [*recipe_notes(self.recipe), *notes, *trained.notes]
            store.begin_run({}, 0)
            lacking = sum(map(len, missing_samples(store.db, description).values()))
            self.tell(
                f"Scoring {self.subject.label} on {len(tasks)} tasks as {folder.name}: {lacking} episodes to play."
            )
            try:
                await self._play(tasks, folder, store, description)
            except asyncio.CancelledError:
                store.end_run(RunState.STOPPED)
                raise
            except Exception as error:
                cause = first_cause(error)
                store.end_run(RunState.FAILED, str(cause), 2 if isinstance(cause, UserError) else 1)
                raise cause from cause.__cause__
            finally:
                # Whatever the ending, what has a score can be used.
                result = result_of(store.db, folder, description, self._unchecked, trained.overlap, notes)
                write_atomically(folder.path / "result.json", json.dumps(asdict(result), indent=2))
            store.end_run(RunState.FINISHED)
            return result

    async def _play(self, tasks: list[Task], folder: RunFolder, store: Writer, description: EvalDescription) -> None:
        recipe, aside, missing = self.recipe, set_aside(store.db), missing_samples(store.db, description)
        if not (open_tasks := [task for task in tasks if task.id in missing or task.id in aside]):
            return
        async with AsyncExitStack() as stack:
            # An endpoint is quick to ask, and weights are slow to load.
            served = await self._served(folder, store, stack) if missing and self.subject.url else None
            runtime = await stack.enter_async_context(
                runtime_for(open_tasks, recipe.sandbox, self.progress, recipe.cluster.address)
            )
            grader = Grader(runtime, partial(_with_room, DiskMonitor(folder, min_free_gib=0)))
            admission = Admission(grader, recipe.sandbox, recipe.tasks.admission_runs, cores_of(runtime))
            # Lasting decisions are cached, and the others may be different today.
            for task in open_tasks:
                if task.id in aside:
                    await admitted(task, admission, store)
            if not (missing := missing_samples(store.db, description)):
                return
            agent = await self._agent(runtime, stack)
            served = served or await self._served(folder, store, stack)
            store.set(state=RunState.RUNNING, activity="Evaluating")
            self.progress(f"Playing {sum(map(len, missing.values()))} episodes")
            # Each episode has a player of its own. They share a stock, which holds sandboxes back if memory is short.
            stock = served.player(agent, grader).stock

            def player() -> EpisodeRunner:
                made = served.player(agent, grader)
                made.stock = stock
                made.transcripts = folder.path / "transcripts" if self.transcripts_in else None
                return made

            playing = Playing(
                recipe,
                self.subject.step,
                admission,
                player,
                store,
                self.tell,
                self._unchecked,
            )
            async with asyncio.TaskGroup() as work:
                watching = work.create_task(served.failure())
                await playing.run({task: missing[task.id] for task in open_tasks if task.id in missing})
                watching.cancel()

    async def _served(self, folder: RunFolder, store: Writer, stack: AsyncExitStack) -> Served:
        if self.subject.gold:
            return await served_gold(self.recipe, self.subject, store)
        if self.subject.url:
            return await served_endpoint(self.recipe, self.subject, self.key, folder, store, stack)
        return await served_weights(self.recipe, self.subject, folder, store, stack, self.progress)

    async def _agent(self, runtime: Runtime, stack: AsyncExitStack) -> type[Agent] | Runner:
        if not isinstance(chosen := chosen_agent(self.recipe), Program):
            return chosen
        showing(runtime, self.recipe)
        scratch = stack.enter_context(scratch_folder())
        shown = await asyncio.to_thread(program_folder, chosen, self.recipe, scratch, self.progress)
        return await stack.enter_async_context(program_runner(chosen, shown, self.recipe, runtime))


@contextmanager
def _with_room(disk: DiskMonitor) -> Iterator[None]:
    """On a full disk, tests fail for no fault of the patch."""

    def check() -> None:
        if disk.low():
            raise InfraError(f"The disk of {disk.places[0]} is full.", "Make room, as with `appliance images prune`.")

    check()
    yield
    check()
