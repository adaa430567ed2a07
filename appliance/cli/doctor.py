"""The `doctor` command, which checks the machine."""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer

from appliance.cli.options import AsJson, RecipeWords
from appliance.cli.output import EXIT_INTERRUPTED, say, show, show_json
from appliance.errors import UserError

Full = Annotated[bool, typer.Option("--full", help="Train a small model, resume and export it, and write a report.")]


def doctor(words: RecipeWords = None, full: Full = False, as_json: AsJson = False) -> None:
    """Check this machine, and exit 1 if a run could not start. Only --full installs anything."""
    if words and not full:
        raise UserError("Only `doctor --full` takes a recipe or settings.", "Add --full, or use `appliance plan`.")
    raise typer.Exit(_run_full_check(words or [], as_json) if full else _run_quick_checks(as_json))


def _run_quick_checks(as_json: bool) -> int:
    """Print the checks that install nothing, and return the exit status."""
    from appliance.doctor.checks import quick_checks
    from appliance.machine.detect import this_machine

    machine = this_machine()
    checks = quick_checks(machine)
    if as_json:
        show_json({"machine": machine.model_dump(), "checks": checks})
    else:
        show("\n".join(map(str, checks)))
    return 0 if all(result.ok for result in checks) else 1


def _run_full_check(words: list[str], as_json: bool) -> int:
    """Do a smoke run, write its report and print its stages. Returns the exit status."""
    from appliance.cli.recipes import check_recipe, create_run_folder, split_words
    from appliance.doctor.report import write_report
    from appliance.doctor.secrets import without_secrets
    from appliance.doctor.smoke_run import SmokeRun, smoke_recipe
    from appliance.recipe.loading import word_settings

    def say_if_possible(line: str) -> None:
        with suppress(OSError):  # The terminal may be gone, and the run must still be stopped.
            say(line)

    name, settings = split_words(words)
    recipe = smoke_recipe(name, settings)
    check_recipe(recipe)
    folder = create_run_folder("doctor")
    say(f"Trying a small run in {folder.path}. Ctrl-C stops it.")
    user_chose_lr = bool(name) or "train.lr" in word_settings(settings)
    smoke_run = SmokeRun(recipe, folder, say_if_possible, user_chose_lr=user_chose_lr)
    smoke_run.run()
    report = write_report(smoke_run)
    stages = [replace(stage, detail=without_secrets(stage.detail)) for stage in smoke_run.stages]
    if as_json:
        machine = smoke_run.machine.model_dump() if smoke_run.machine else None
        checks = [replace(result, detail=without_secrets(result.detail)) for result in smoke_run.checks]
        show_json({"machine": machine, "checks": checks, "run": folder.name, "stages": stages, "report": report})
    else:
        show("\n".join(map(str, stages)))
        show(f"The report is in {report}. Read it before you share it.")
    results = {stage.result for stage in stages}
    if "interrupted" in results:
        return EXIT_INTERRUPTED
    return 0 if results == {"ok"} else 1
