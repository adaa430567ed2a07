"""The `eval` command, which scores a model on held-out tasks."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.options import AsJson, BestCheckpoint, CheckpointStep, Endpoint, EndpointModel
from appliance.cli.output import progress_printer, say, score_and_interval, show, show_json, show_table
from appliance.cli.resumable import pop_secret, run_interruptibly
from appliance.utils.text import one_line

if TYPE_CHECKING:
    from appliance.evaluation.results import EvalResult

_CAUSES_SHOWN = 5


def evaluate(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="RECIPE|RUN KEY=VALUE", help="Default: the latest run.")
    ] = None,
    step: CheckpointStep = None,
    best: BestCheckpoint = False,
    endpoint: Endpoint = None,
    model: EndpointModel = None,
    name: Annotated[str | None, typer.Option(help="What to call the evaluation.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a checkpoint, a model or an endpoint on held-out tasks. The same command again plays what is missing."""
    from appliance.agents.registry import load_agent
    from appliance.cli.recipes import split_words
    from appliance.evaluation.evaluator import Evaluation
    from appliance.evaluation.options import EvalOptions
    from appliance.gateway.clients.openai import KEY_VARIABLE
    from appliance.sandbox.create import runtime_class
    from appliance.tasks.splits import evaluation_tasks

    key = pop_secret(KEY_VARIABLE)
    progress = progress_printer()
    source, settings = split_words(words or [])
    options = EvalOptions(source, settings, step=step, best=best, endpoint=endpoint, model=model, evaluation=name)
    recipe, run = options.recipe_and_run()
    # An unknown agent or runtime is refused before anything is downloaded.
    load_agent(recipe)
    runtime_class(recipe.sandbox.runtime)
    tasks, notes = evaluation_tasks(recipe)
    target = options.target(recipe, run, progress)
    evaluation = Evaluation(recipe, target, tasks, progress, say, key=key)
    result = run_interruptibly(evaluation.run(name, notes))
    if as_json:
        show_json(result)
    else:
        _show_result(result)
    raise typer.Exit(1 if result.unscored or not result.episodes else 0)


def _show_result(result: "EvalResult") -> None:
    show(f"{result.model} solved {result.solved} of {result.episodes} episodes on {len(result.tasks)} tasks.")
    if result.pass_at:
        rows = [(f"pass@{k}", *score_and_interval(score), score.tasks) for k, score in result.pass_at.items()]
        show_table(("", "SCORE", "95% INTERVAL", "TASKS"), rows)
    if result.set_aside:
        _show_causes(f"Tasks that are set aside, and in no score: {len(result.set_aside)}.", result.set_aside)
    if result.unscored:
        _show_causes(f"Unscored episodes: {result.unscored}. The same command tries them again.", result.errors)
    for note in result.notes:
        show(f"Note: {note}")
    show(f"The evaluation {result.name} and its predictions are in {result.folder}")


def _show_causes(headline: str, causes: dict[str, str]) -> None:
    """Print a headline, and under it the first few tasks with the cause for each."""
    show(headline)
    for task, cause in islice(causes.items(), _CAUSES_SHOWN):
        # The last line of a traceback says what happened.
        summary = cause.strip().splitlines()[-1] if cause.startswith("Traceback") else cause
        show(f"  {task}: {one_line(summary, 600)}")
    if len(causes) > _CAUSES_SHOWN:
        show("  result.json has the rest.")
