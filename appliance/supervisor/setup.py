"""Carrying out a plan's set-up steps, with their progress in the store."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from appliance.agents.attempt import Agent, chosen_agent, uses_tools
from appliance.agents.programs.agent import Runner, program_runner, showing
from appliance.agents.programs.folder import program_folder
from appliance.agents.programs.program import Program
from appliance.evaluation.conditions import Conditions, score_conditions
from appliance.evaluation.run_migration import complete_tasks, complete_trained
from appliance.evaluation.task_digests import TaskDigests, task_digests
from appliance.gateway.tokens.template import ChatTemplate
from appliance.plan.warm_start import warm_start_steps
from appliance.recipe.schema import Recipe
from appliance.sandbox.create import open_runtime
from appliance.sandbox.image_estimate import images_to_pull
from appliance.sandbox.remote.runtime import RemoteRuntime
from appliance.sandbox.runtime import Runtime
from appliance.store.base_model import known_model, model_digests, record_base_model
from appliance.store.folder import RunFolder
from appliance.store.warm_start import WarmStartFolder
from appliance.store.writer import Writer
from appliance.supervisor import warm_start
from appliance.supervisor.image_prefetch import needed_images
from appliance.tasks.disk_index import RunTasks, run_tasks
from appliance.trainers.base import Plan, open_ports
from appliance.trainers.embedded.environment import trainer_python
from appliance.trainers.model.download import model_folder
from appliance.trainers.slime.backend import SlimePlan
from appliance.trainers.slime.convert import convert
from appliance.trainers.slime.setup import check_flags, check_machine, refuse_open_network, verify_stack
from appliance.utils.progress import Progress
from appliance.utils.text import one_line, without_credentials

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    runtime: Runtime
    agent: type[Agent] | Runner
    tasks: RunTasks
    task_digests: TaskDigests
    conditions: Conditions
    model: Path
    template: ChatTemplate
    notes: list[str]


async def set_up(plan: Plan, folder: RunFolder, store: Writer, stack: AsyncExitStack) -> Parts:
    """What must be closed after the run goes on `stack`."""
    recipe = plan.recipe
    if refusal := open_ports(recipe):
        raise refusal
    with setup_step(plan, store, "sandbox") as progress:
        runtime = await stack.enter_async_context(
            open_runtime(recipe.sandbox, recipe.cluster.address, folder.scratch, progress)
        )
        if isinstance(runtime, RemoteRuntime):
            runtime.fleet.report_to(lambda text: note(store, "machines", [text]))
        if isinstance(chosen := chosen_agent(recipe), Program):
            showing(runtime, recipe)
    with setup_step(plan, store, "tasks"):
        tasks = await asyncio.to_thread(run_tasks, recipe, folder)
        digests = await asyncio.to_thread(task_digests, tasks.held_out)
        conditions = await asyncio.to_thread(score_conditions, recipe, digests)
        note(store, "eval", complete_tasks(store, conditions, digests))
        complete_trained(store, tasks.train)
    notes = await _set_up_stack(plan, folder, store, runtime, tasks) if isinstance(plan, SlimePlan) else []
    with setup_step(plan, store, "model") as progress:
        model = await asyncio.to_thread(_starting_model, recipe, folder, progress)
        template = await asyncio.to_thread(ChatTemplate, model, recipe.model.tool_format, recipe.model.thinking)
        if uses_tools(recipe.agent.name):
            await asyncio.to_thread(template.prove_tools)
    agent: type[Agent] | Runner
    if isinstance(chosen, Program):
        with setup_step(plan, store, "agent") as progress:
            shown = await asyncio.to_thread(program_folder, chosen, recipe, folder.scratch, progress)
            agent = await stack.enter_async_context(program_runner(chosen, shown, recipe, runtime))
    else:
        agent = chosen
    store.set(cold_eval=warm_start.cold_score(folder))
    for name in warm_start_steps(recipe):
        with setup_step(plan, store, name) as progress:
            await asyncio.to_thread(warm_start.carry_out, name, folder, progress)
        note(store, "warm_start", warm_start.notes(name, folder))
        store.set(cold_eval=warm_start.cold_score(folder))
    if recipe.warm_start.demonstrations:
        model = WarmStartFolder(folder).model
    store.set(activity="Reading the model's weights")
    note(store, "model", record_base_model(store, folder, model, await asyncio.to_thread(model_digests, model)))
    store.set(activity="Setting up")
    if isinstance(plan, SlimePlan):
        with setup_step(plan, store, "convert") as progress:
            await asyncio.to_thread(convert, model, plan.shape.flags, plan.stack, plan.gpus, progress)
    else:
        with setup_step(plan, store, "packages") as progress:
            await asyncio.to_thread(trainer_python, bool(plan.train_gpus), progress)
    return Parts(runtime, agent, tasks, digests, conditions, model, template, notes)


def _starting_model(recipe: Recipe, folder: RunFolder, progress: Progress) -> Path:
    """The warm model once there is one, and otherwise the recipe's own."""
    warm = WarmStartFolder(folder)
    warm_start.prepare(recipe, folder)
    if warm.model.exists():
        return warm.model
    return known_model(recipe, folder) or model_folder(recipe.model, progress)


async def _set_up_stack(
    plan: SlimePlan, folder: RunFolder, store: Writer, runtime: Runtime, tasks: RunTasks
) -> list[str]:
    with setup_step(plan, store, "machine"):
        await asyncio.to_thread(refuse_open_network, plan)
        images, room = await images_to_pull(runtime, needed_images(plan.recipe, tasks))
        notes = await asyncio.to_thread(check_machine, plan, folder.path, images, room)
    with setup_step(plan, store, "stack") as progress:
        await asyncio.to_thread(plan.stack.ensure, progress)
    with setup_step(plan, store, "verify") as progress:
        store.set(stack="\n".join(await asyncio.to_thread(verify_stack, plan, progress)))
    with setup_step(plan, store, "flags") as progress:
        await asyncio.to_thread(check_flags, plan, folder.path, progress)
    return notes


def note(store: Writer, rule: str, notes: Iterable[str]) -> None:
    for text in notes:
        _log.warning("%s", text)
        store.alert(rule, text)


@contextmanager
def setup_step(plan: Plan, store: Writer, name: str) -> Iterator[Progress]:
    """The progress function may be called from any thread. Once the step is left, it raises, to end that thread."""
    loop, left, last = asyncio.get_running_loop(), threading.Event(), 0.0

    def progress(detail: str, done: int = 0, total: int = 0) -> None:
        nonlocal last
        if left.is_set():
            raise InterruptedError
        if time.monotonic() - last > 0.2 or done == total > 0:
            last = time.monotonic()
            loop.call_soon_threadsafe(store.setup_progress, name, one_line(without_credentials(detail)), done, total)

    _log.info("%s", plan.setup[name])
    store.setup_state(name, "running")
    try:
        yield progress
    finally:
        left.set()
    store.setup_state(name, "done")
