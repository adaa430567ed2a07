"""The `tune` command, which searches recipe keys over short runs."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.options import AsJson, RecipeWords
from appliance.cli.output import say, show, show_json, show_table
from appliance.cli.resumable import ensure_extra, interruptible

if TYPE_CHECKING:
    from appliance.tuning.search import SearchResult


def tune(
    search: Annotated[list[str], typer.Option(metavar="KEY=VALUES", help="LOW..HIGH or A,B,C. Once for each key.")],
    words: RecipeWords = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="For the best recipe.")] = Path("tuned.toml"),
    trials: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Runs in all.")] = 10,
    steps: Annotated[int, typer.Option(min=0, metavar="N", help="Of each run. Default: a third, from 3 to 10.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Search recipe keys over short runs, and write the best recipe. Repeat the command to resume."""
    ensure_extra("tune")
    from appliance.cli.recipes import check_and_plan, split_words
    from appliance.machine.detect import this_machine
    from appliance.trainers.default_recipe import default_recipe
    from appliance.tuning.search import RecipeSearch
    from appliance.tuning.space import parse_space

    machine = this_machine()
    name, settings = split_words(words or [])
    with interruptible():
        recipe_search = RecipeSearch(
            recipe_name=name or default_recipe(machine),
            settings=settings,
            space=parse_space(search),
            steps=steps,
            check_and_plan=lambda recipe, folder: check_and_plan(recipe, machine, folder),
            say=say,
        )
        result = recipe_search.run(trials, out.absolute())
    if as_json:
        show_json(result)
    else:
        _show_result(result)


def _show_result(result: "SearchResult") -> None:
    rows = []
    for trial in result.trials:
        score = None if trial.score is None else f"{trial.score:.1%}"
        rows.append((trial.run, trial.state, score, " ".join(trial.settings)))
    show_table(("RUN", "STATE", "HELD OUT", "SETTINGS"), rows)
    show(f"The best is {' '.join(result.best.settings)}. Its score is partly luck, so expect a little less.")
    show(f"Train with it: `appliance up {shlex.quote(result.recipe)}`")
