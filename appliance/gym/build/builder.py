"""`gym build`, from projects to their task file and recipe."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from appliance.errors import UserError
from appliance.gateway.clients.openai import OpenAIClient
from appliance.grading.admission import Admission
from appliance.grading.grader import Grader
from appliance.gym.build.folder import Conditions, GymFolder, GymProject, conditions_of, gym_folder, open_gym
from appliance.gym.build.llm_writer import LLMBugWriter
from appliance.gym.build.project import Project, copied
from appliance.gym.build.project_builder import Filling, Pace
from appliance.gym.build.results import Gym, left_out, write_gym
from appliance.gym.build.survey import surveyed
from appliance.gym.build.validator import CandidateValidator
from appliance.machine.detect import this_machine
from appliance.recipe.loading import load_recipe
from appliance.records import Task
from appliance.sandbox.create import temporary_runtime
from appliance.sandbox.scratch import scratch_folder
from appliance.trainers.default_recipe import auto_recipe
from appliance.utils.progress import Progress

Tell = Callable[[str], None]


@dataclass(frozen=True)
class Request:
    projects: Sequence[str]
    out: Path | None
    limit: int
    """For each project."""
    jobs: int
    sources: Sequence[str]
    install: str | None = None
    test: str = ""
    settings: Sequence[str] = ()
    """Of the sandbox, as `key=value`."""
    endpoint: str = ""
    model: str = ""
    key: str = field(default="", repr=False)
    describe: bool = False
    hold_out: Sequence[str] = ()
    """Further projects, or some of `projects`, by place or by name."""
    easy: bool = False


async def build(request: Request, progress: Progress, tell: Tell) -> Gym:
    async with AsyncExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        projects = await asyncio.to_thread(_copies, request, scratch, progress)
        folder = gym_folder(request.out, projects)
        author = await _author(request, stack)
        parts = stack.enter_context(open_gym(folder, projects))
        try:
            await _fill(request, folder, parts, author, progress, tell)
        except BaseException:
            if any(part.journal.rows() for part in parts):
                gym = write_gym(folder, parts, request.settings)
                tell(f"The {gym.tasks} tasks so far are in {gym.task_file}, and their recipe is {gym.recipe}.")
            raise
        return _finished(request, folder, parts)


def _copies(request: Request, scratch: Path, progress: Progress) -> dict[Project, Conditions]:
    projects: dict[str, Project] = {}
    held_out = set()
    for number, where in enumerate([*request.projects, *request.hold_out]):
        project = projects.get(where) if number >= len(request.projects) else None
        if not project:
            (own := scratch / str(number)).mkdir()
            project = copied(where, own, progress)
        project = _first_of(project, projects)
        if number >= len(request.projects):
            held_out.add(project)
    if len(held_out) == len(projects):
        raise UserError("--hold-out leaves no project to train on.", "Name another project too.")
    return {each: conditions_of(each, request.install, request.test, each in held_out) for each in projects.values()}


def _first_of(project: Project, projects: dict[str, Project]) -> Project:
    """Add a project by its name. One that is given twice, under any name, counts once."""
    for other in projects.values():
        if other.digest == project.digest:
            return other
    if projects.setdefault(project.name, project) is not project:
        raise UserError(f"Two different projects are named {project.name}.", "Rename the folder or the archive of one.")
    return project


async def _author(request: Request, stack: AsyncExitStack) -> LLMBugWriter | None:
    if not request.endpoint:
        return None
    endpoint = OpenAIClient(request.endpoint, request.model, request.key)
    stack.push_async_callback(endpoint.close)
    await endpoint.probe((), 1.0)
    return LLMBugWriter(endpoint, request.model)


async def _fill(
    request: Request,
    folder: GymFolder,
    parts: Sequence[GymProject],
    author: LLMBugWriter | None,
    progress: Progress,
    tell: Tell,
) -> None:
    machine = this_machine()
    jobs = request.jobs or machine.cpus
    # Admission's results then hold for the recipe's runs on this machine too.
    recipe = load_recipe(auto_recipe(machine), request.settings)
    async with temporary_runtime(recipe.sandbox, progress) as runtime:
        admission = Admission(Grader(runtime), recipe.sandbox, recipe.tasks.admission_runs, jobs)
        trials = []
        # Every project is installed first, so that one that cannot work stops the build early.
        for part in parts:
            name = part.project.name
            task = Task(name, "", repo_path=part.repo, file=folder.tasks, test_command=request.test, keep_install=True)
            with _about(part, parts, tell) as say:
                if not (survey := part.journal.survey):
                    part.journal.add(survey := await surveyed(runtime, task, request.install, say))
                for note in survey.notes:
                    say(f"Note: {note}")
            seen = {mark for each in part.journal.outcomes.values() for mark in each.marks}
            describer = author if request.describe else None
            trials.append(
                CandidateValidator(name, folder.tasks, survey.bench(runtime, task), survey, admission, describer, seen)
            )
        pace = Pace()
        for number, part in enumerate(parts):
            later = sum(max(0, request.limit - len(each.journal.rows())) for each in parts[number + 1 :])
            with _about(part, parts, tell) as say:
                filling = Filling(
                    part.project, part.journal, trials[number], author, request.limit, later, pace, say, request.easy
                )
                await filling.run(request.sources, jobs)


@contextmanager
def _about(part: GymProject, parts: Sequence[GymProject], tell: Tell) -> Iterator[Tell]:
    """Among several projects, each message and each error names its own."""
    prefix = f"{part.project.name}: " if len(parts) > 1 else ""
    try:
        yield lambda text: tell(prefix + text)
    except UserError as error:
        if not prefix:
            raise
        raise UserError(prefix + error.cause, f"{error.fix} Or leave this project out.".strip()) from error


def _finished(request: Request, folder: GymFolder, parts: Sequence[GymProject]) -> Gym:
    problems = {part.project.name: _nothing_found(request, part) for part in parts if not part.journal.rows()}
    trained = [part.project.name for part in parts if not part.held_out]
    if all(name in problems for name in trained):
        raise problems[trained[0]]
    gym = write_gym(folder, parts, request.settings)
    notes = [f"{name} has no task. {error.cause} {error.fix}" for name, error in problems.items()]
    if any(each.tasks > request.limit for each in gym.projects):
        notes.append("An earlier build made more tasks than --limit, and they are kept.")
    plain = sum(row["statement_by"] == "failure" for part in parts for row in part.journal.rows())
    if request.describe and plain:
        notes.append(f"{plain} statements are the failure's own: they are older, or the model's would not do.")
    return replace(gym, notes=gym.notes + notes)


def _nothing_found(request: Request, part: GymProject) -> UserError:
    survey = part.journal.survey
    if "injected" in request.sources and not (survey and survey.lines):
        return UserError(
            "The tests run none of the project's own files, or only a second copy of them.",
            "Remove copies of its files, and have --install install it in place, as `pip install -e .` does. "
            "In --test, turn coverage off.",
        )
    if counts := left_out([part]):
        reasons = "; ".join(f"{reason} ({count})" for reason, count in counts.items())
        other_bugs = "leave --easy out" if request.easy else "try other --sources"
        return UserError(f"No candidate made a task: {reasons}.", f"Add tests that check results, or {other_bugs}.")
    if "injected" not in request.sources:
        cause = "There is no candidate. A commit has to change both code and tests, and a shallow clone has few."
        return UserError(cause, "Give a full clone, or add `injected` to --sources.")
    if request.easy:
        return UserError("No test calls a short function in which an easy bug could be put.", "Leave --easy out.")
    return UserError("The tests run no function in which a bug could be put.", "Add tests of the project's functions.")
