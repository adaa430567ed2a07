"""The maker of a run's new tasks: it chooses an environment and a bug, and has the bug made into a task."""

import asyncio
import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from random import Random
from typing import NamedTuple, NoReturn

from appliance.errors import TaskError, UserError
from appliance.gateway.session import Budget
from appliance.gym.build.candidates import LEVELS, Candidate, CandidateRejected
from appliance.gym.build.sources.agent import AGENT, AgentBugWriter
from appliance.gym.build.sources.kinds import DIFFICULTIES, make_bug
from appliance.gym.refresh.environments import Environment, GymProject, gym_projects, project_of
from appliance.gym.refresh.held_out import held_out_code
from appliance.gym.refresh.image_environments import ImageEnvironments, has_image_environment
from appliance.gym.refresh.pass_rates import BugTraits, PassRates
from appliance.rollout.task_maker import MakerContext, NewTask, NothingToTry, RunningParts
from appliance.rollout.task_sampler import REDRAWN
from appliance.store.made_tasks import GroupOutcome, MadeTask
from appliance.utils.text import one_line

_log = logging.getLogger(__name__)

_PROPOSALS = 400
"""A bug is chosen from this many random ones, by how near to a half their predicted pass rates are."""
_POLICY_FAILURES = 12
"""After so many failures in a row, the policy writes no more bugs until the next step."""
_REPEATS = "it repeats another task"


class _Proposal(NamedTuple):
    environment: Environment
    traits: BugTraits


class BugMaker:
    """A `TaskMaker` that puts bugs into a gym's projects, and into the images of tasks that were just played."""

    def __init__(self, context: MakerContext) -> None:
        recipe = context.harness.recipe
        self._context = context
        # With slots of its own, it never holds up the admission of a task that a step waits for.
        self._admission = context.harness.admission(recipe.tasks.admission_runs or 1, context.jobs)
        self._random = Random(f"{recipe.train.seed}/{len(context.earlier)}")
        self._rates = PassRates()
        self._policy_failures = 0
        self._made = {task.id: task for task in context.earlier}
        self._names_tried = set(self._made)
        self._traits = {task.id: BugTraits(**task.facts["traits"]) for task in context.earlier}

        projects = gym_projects(context.tasks.values())
        if not projects and not any(map(has_image_environment, context.tasks.values())):
            raise UserError(
                "tasks.refresh_every is set, but no training task has an image or comes from a gym.",
                "Train on a data set with images, or on what `appliance gym build` writes. Or set it to 0.",
            )
        self._held_out = held_out_code(recipe, context.held_out, projects)
        self._projects = [self._open_project(project) for project in projects]
        self._images = ImageEnvironments(context, self._admission, self._held_out.covers)

    def allows(self, task: MadeTask) -> bool:
        project = task.facts["traits"]["project"]
        return not any(self._held_out.covers(project, location) for location in task.facts["functions"])

    def learn(self, outcomes: Sequence[GroupOutcome]) -> None:
        tasks = self._context.tasks
        self._policy_failures = 0
        # A replay was chosen for its outcome, so it says nothing about new tasks.
        first_plays = [outcome for outcome in outcomes if outcome.epoch != REDRAWN]
        for outcome in first_plays:
            if outcome.task not in self._traits and outcome.task in tasks:
                self._traits[outcome.task] = BugTraits(project_of(tasks[outcome.task]))
        known = [outcome for outcome in first_plays if outcome.task in self._traits]
        self._rates = PassRates([(self._traits[outcome.task], outcome.solved / outcome.scored) for outcome in known])
        self._images.recently_played = [outcome.task for outcome in known if outcome.task in tasks]

    async def try_one(self, run: RunningParts) -> NewTask | None:
        if await self._images.renew(run.images):
            return None
        environments = [each for each in (*self._projects, *self._images.open) if not each.is_spent]
        share = self._context.harness.recipe.tasks.refresh_by_policy
        policy = run.policy if self._random.random() < share and self._policy_failures < _POLICY_FAILURES else None
        proposals = self._proposals(environments, {AGENT: LEVELS} if policy else DIFFICULTIES)
        chosen = await asyncio.to_thread(self._choose, proposals)
        if not chosen:
            self._give_up(environments)
        (environment, traits), candidate = chosen
        new = None
        try:
            async with self._images.using(environment, run.images):
                candidate = candidate or await self._written_bug(environment, traits, run)
                new = await self._make_task(environment, candidate)
        except (CandidateRejected, TaskError) as rejection:
            _log.info("A new %s bug in %s is left out: %s", traits.kind, traits.function, one_line(str(rejection)))
            if policy:
                self._count_policy_failure()
        if new and policy:
            self._policy_failures = 0
        # That the policy cannot write a bug says nothing about the place.
        if new or not policy:
            environment.count(traits.function, is_admitted=bool(new))
        return new

    def _count_policy_failure(self) -> None:
        self._policy_failures += 1
        if self._policy_failures == _POLICY_FAILURES:
            self._context.note(
                f"The model failed {_POLICY_FAILURES} times in a row to write a bug, so other kinds took the place of "
                "its own. `appliance logs` has the reasons. tasks.refresh_by_policy = 0 saves these tries."
            )

    def _open_project(self, project: GymProject) -> Environment:
        environment = project.open(self._context.harness.runtime, self._admission, self._held_out.covers)
        for row in project.journal.rows():
            self._traits[row["instance_id"]] = replace(environment.traits_of_row(row), is_given=True)
            self._names_tried.add(row["instance_id"])
        return environment

    def _give_up(self, environments: Sequence[Environment]) -> NoReturn:
        for environment in environments:
            environment.is_spent = True
        if self._projects:
            self._context.note("The gym's projects give no more new tasks. A gym of more projects would.")
        elif not self._images.is_opening:
            self._context.note("At times, no image of a task that was just played has had any more new tasks to give.")
        raise NothingToTry

    def _proposals(self, environments: Sequence[Environment], kinds: Mapping[str, range]) -> Iterator[_Proposal]:
        """Yield random bugs in a random order, in which those with a pass rate near a half tend to come first."""
        random = self._random
        places = [
            (environment, location) for environment in environments for location in environment.usable_functions()
        ]
        proposals = []
        for environment, location in random.choices(places, k=_PROPOSALS) if places else ():
            kind = random.choice(list(kinds))
            direct = kind != AGENT and location in environment.called_by_tests and random.random() < 0.5
            traits = environment.traits(location, kind, random.choice(kinds[kind]), direct)
            proposals.append(_Proposal(environment, traits))
        weights = [self._rates.promise(proposal.traits) for proposal in proposals]
        while proposals:
            (index,) = random.choices(range(len(proposals)), weights)
            del weights[index]
            yield proposals.pop(index)

    def _choose(self, proposals: Iterable[_Proposal]) -> tuple[_Proposal, Candidate | None] | None:
        """Return the first proposal that gives an untried bug, and that bug unless the policy is to write it."""
        for proposal in proposals:
            if proposal.traits.kind == AGENT:
                return proposal, None
            with suppress(CandidateRejected):
                return proposal, self._injected_bug(*proposal)
        return None

    def _injected_bug(self, environment: Environment, traits: BugTraits) -> Candidate:
        function = environment.functions[traits.function]
        others = environment.others(traits.function)
        candidate = make_bug(traits.kind, traits.difficulty, function, others, self._random)
        name = f"{environment.validator.project_name}.{candidate.name}"
        if name in self._names_tried:
            raise CandidateRejected(_REPEATS)
        self._names_tried.add(name)
        return replace(candidate, required_call=function.node.name) if traits.direct else candidate

    async def _written_bug(self, environment: Environment, traits: BugTraits, run: RunningParts) -> Candidate:
        assert run.policy
        recipe = self._context.harness.recipe
        agent = recipe.agent
        budget = Budget(recipe.model.context, agent.max_turns, agent.max_turn_tokens, recipe.train.temperature)
        writer = AgentBugWriter(run.policy, "policy", budget, agent.timeout, run.clock, agent.tools)
        function = environment.functions[traits.function]
        others = environment.others(traits.function)
        return await writer.write_bug(environment.validator.tests, traits.difficulty, function, others, self._random)

    async def _make_task(self, environment: Environment, candidate: Candidate) -> NewTask:
        if any(self._held_out.covers(environment.project, location) for location in candidate.functions):
            raise CandidateRejected("it changes a held-out function")
        row, duplicate_keys = await environment.validator.validate(candidate)
        digests = [hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16] for key in duplicate_keys]
        # The validator knows only the tasks of this process, and of this environment.
        if any(not set(digests).isdisjoint(task.facts["digests"]) for task in self._made.values()):
            raise CandidateRejected(_REPEATS)
        traits = environment.traits_of_row(row)
        made = MadeTask(
            id=row["instance_id"],
            parent=environment.parent.id,
            origin=_origin(environment, candidate),
            facts={"traits": asdict(traits), "functions": row["functions"], "digests": digests},
        )
        if made.id in self._made or made.id in self._context.tasks:
            raise CandidateRejected(_REPEATS)
        self._made[made.id] = made
        self._traits[made.id] = traits
        return NewTask(made, row | {"repo": environment.parent.repo})


def _origin(environment: Environment, candidate: Candidate) -> str:
    parent = environment.parent
    place = f"the image of {parent.id}" if parent.image else parent.repo
    difficulty = f" of difficulty {candidate.difficulty}" if len(DIFFICULTIES.get(candidate.kind, LEVELS)) > 1 else ""
    return f"{candidate.kind} bug{difficulty} in {', '.join(candidate.functions)} of {place}"
