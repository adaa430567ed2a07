"""`tune`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import AsJson, RecipeWords, say, show, show_json, show_table
from appliance.cli.resumable import need_extra, stoppable

if TYPE_CHECKING:
    from appliance.recipe.schema import Recipe
    from appliance.store.folder import RunFolder


def tune(
    search: Annotated[list[str], typer.Option(metavar="KEY=VALUES", help="LOW..HIGH or A,B,C. Once for each key.")],
    words: RecipeWords = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="For the best recipe.")] = Path("tuned.toml"),
    trials: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Runs in all.")] = 10,
    steps: Annotated[int, typer.Option(min=0, metavar="N", help="Of each run. Default: a third, from 3 to 10.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Search recipe keys over short runs, and write the best recipe. The same command again goes on."""
    need_extra("tune")
    from appliance.cli.recipes import ready_to_run, split_words
    from appliance.machine.detect import this_machine
    from appliance.trainers.default_recipe import default_recipe
    from appliance.tuning.search import Study
    from appliance.tuning.space import space_of

    def prepared(recipe: "Recipe", folder: "RunFolder") -> "Recipe":
        return ready_to_run(recipe, machine, folder)

    machine, (name, settings) = this_machine(), split_words(words or [])
    with stoppable():
        study = Study(name or default_recipe(machine), settings, space_of(search), steps, prepared, say)
        found = study.run(trials, out.absolute())
    if as_json:
        return show_json(found)
    rows = [
        (each.run, each.state, None if each.score is None else f"{each.score:.1%}", " ".join(each.settings))
        for each in found.trials
    ]
    show_table(("RUN", "STATE", "HELD OUT", "SETTINGS"), rows)
    show(f"The best is {' '.join(found.best.settings)}. The best of many was also lucky, so expect a little less.")
    return show(f"Train with it: `appliance up {shlex.quote(found.recipe)}`")
