"""`eval`."""

from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import AsJson, progress_lines, say, show, show_json, show_table
from appliance.cli.resumable import Endpoint, EndpointModel, resumably, secret
from appliance.utils.text import one_line

if TYPE_CHECKING:
    from appliance.evaluation.results import EvalResult
    from appliance.evaluation.statistics import Estimate

Step = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="A run's checkpoint; 0 is its original. Default: the newest.")
]
Best = Annotated[bool, typer.Option("--best", help="The run's checkpoint with the best held-out score.")]
_NAMED = 5


def evaluate(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="RECIPE|RUN KEY=VALUE", help="Default: the latest run.")
    ] = None,
    step: Step = None,
    best: Best = False,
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

    key, progress = secret(KEY_VARIABLE), progress_lines()
    choice = EvalOptions(*split_words(words or []), step, best, endpoint, model, evaluation=name)
    recipe, run = choice.recipe_and_run()
    load_agent(recipe)
    runtime_class(recipe.sandbox.runtime)
    tasks, notes = evaluation_tasks(recipe)
    evaluation = Evaluation(recipe, choice.subject(recipe, run, progress), tasks, progress, say, key)
    result = resumably(evaluation.run(name, notes))
    (show_json if as_json else _show)(result)
    raise typer.Exit(1 if result.unscored or not result.episodes else 0)


def percentages(estimate: "Estimate") -> tuple[str, str]:
    return f"{estimate.value:.1%}", f"{estimate.low:.1%} to {estimate.high:.1%}"


def _show(result: "EvalResult") -> None:
    show(f"{result.model} solved {result.solved} of {result.episodes} episodes on {len(result.tasks)} tasks.")
    if rows := [(f"pass@{k}", *percentages(each), each.tasks) for k, each in result.pass_at.items()]:
        show_table(("", "SCORE", "95% INTERVAL", "TASKS"), rows)
    if result.set_aside:
        _show_causes(f"Tasks that are set aside, and in no score: {len(result.set_aside)}.", result.set_aside)
    if result.unscored:
        _show_causes(f"Unscored episodes: {result.unscored}. The same command tries them again.", result.errors)
    for note in result.notes:
        show(f"Note: {note}")
    show(f"The evaluation {result.name} and its predictions are in {result.folder}")


def _show_causes(headline: str, causes: dict[str, str]) -> None:
    show(headline)
    for task, cause in list(causes.items())[:_NAMED]:
        # Of a traceback, the last line says what happened.
        show(f"  {task}: {one_line(cause.strip().splitlines()[-1] if cause.startswith('Traceback') else cause, 600)}")
    if len(causes) > _NAMED:
        show("  result.json has the rest.")
