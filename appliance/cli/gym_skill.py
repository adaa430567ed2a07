"""The `gym skill` command, which searches for a skill file that helps an endpoint's model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.options import AsJson, Endpoint, EndpointModel, RecipeOrRunWords
from appliance.cli.output import progress_printer, say, score_and_interval, show, show_json
from appliance.cli.resumable import ensure_extra, interruptible, pop_secret, run_interruptibly

if TYPE_CHECKING:
    from appliance.gym.skills.job import SkillSummary

_REFLECTION_KEY = "APPLIANCE_REFLECTION_KEY"


def skill(
    endpoint: Endpoint,
    model: EndpointModel,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For SKILL.md. Its name is the skill's.")],
    words: RecipeOrRunWords = None,
    budget: Annotated[int, typer.Option(min=1, metavar="N", help="Episodes that the search may play.")] = 300,
    validation: Annotated[int, typer.Option(min=1, metavar="N", help="Training tasks that rank the skills.")] = 20,
    reflection_model: Annotated[str, typer.Option(metavar="NAME", help="Writes the skills. Default: --model.")] = "",
    reflection_endpoint: Annotated[
        str, typer.Option(metavar="URL", help=f"Default: --endpoint. Key: {_REFLECTION_KEY}.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Search for a skill file that makes an endpoint's model solve more tasks. Repeat the command to resume."""
    ensure_extra("skills")
    from appliance.cli.recipes import split_words
    from appliance.evaluation.options import EvalOptions
    from appliance.gateway.clients.openai import KEY_VARIABLE, base_url
    from appliance.gym.skills.job import SkillJob
    from appliance.gym.skills.search import Reflector

    key = pop_secret(KEY_VARIABLE)
    reflection_key = pop_secret(_REFLECTION_KEY)
    progress = progress_printer()
    source, settings = split_words(words or [])
    options = EvalOptions(source, settings, endpoint=endpoint, model=model, training_tasks=True)
    recipe, run = options.recipe_and_run()
    target = options.target(recipe, run, progress)
    reflection_url = base_url(reflection_endpoint) if reflection_endpoint else target.url
    # A key goes only to the address that it was given for.
    if not reflection_key and reflection_url == target.url:
        reflection_key = key
    reflector = Reflector(url=reflection_url, model=reflection_model or target.label, key=reflection_key)
    job = SkillJob(
        recipe=recipe,
        target=target,
        key=key,
        reflector=reflector,
        wait_for=run_interruptibly,
        progress=progress,
        tell=say,
    )
    with interruptible():
        result = job.run(out.absolute(), budget, validation)
    if as_json:
        show_json(result)
    else:
        _show_result(result)


def _show_result(result: "SkillSummary") -> None:
    show(f"The search played {result.episodes} episodes, and reflected on them {result.reflections} times.")
    comparison = result.held_out
    if not comparison:
        if result.reflections:
            reason = "None did better than the start. Raise --budget, or give a stronger --reflection-model."
        else:
            reason = "The agent solved every task that it was given."
        show(f"No skill is written. {reason}")
        return
    for label, side in (("Without the skill", comparison.a), ("With the skill", comparison.b)):
        assert side.pass_at_1
        score, interval = score_and_interval(side.pass_at_1)
        show(f"{label}: {score} of held-out episodes solved ({interval}).")
    gain = comparison.difference
    show(
        f"The difference is {100 * gain.value:+.1f} points, with a 95% interval of {100 * gain.low:+.1f} to "
        f"{100 * gain.high:+.1f}, over {gain.tasks} tasks. The verdict is: {comparison.verdict}."
    )
    show(f"The skill is in {result.file}. Give it to a recipe as agent.skill.")
