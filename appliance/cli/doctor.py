"""`doctor`."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer

from appliance.cli.output import AsJson, RecipeWords, say, show, show_json
from appliance.errors import UserError

Full = Annotated[bool, typer.Option("--full", help="Train a small model, resume and export it, and write a report.")]


def doctor(words: RecipeWords = None, full: Full = False, as_json: AsJson = False) -> None:
    """Check this machine, and exit 1 if a run could not start. Only --full installs anything."""
    from appliance.doctor.checks import quick_checks
    from appliance.machine.detect import this_machine

    if full:
        raise typer.Exit(_full(words or [], as_json))
    if words:
        raise UserError("Only `doctor --full` takes a recipe or settings.", "Add --full, or use `appliance plan`.")
    machine = this_machine()
    checks = quick_checks(machine)
    if as_json:
        show_json({"machine": machine.model_dump(), "checks": checks})
    else:
        show("\n".join(map(str, checks)))
    raise typer.Exit(0 if all(check.ok for check in checks) else 1)


def _full(words: list[str], as_json: bool) -> int:
    from appliance.cli.recipes import check, split_words
    from appliance.doctor.report import write_report
    from appliance.doctor.secrets import without_secrets
    from appliance.doctor.trial import TrialRun, trial_recipe
    from appliance.recipe.loading import word_settings
    from appliance.store.folder import run_folder

    def progress(line: str) -> None:
        with suppress(OSError):  # The terminal may be gone, and the run must still be stopped.
            say(line)

    name, settings = split_words(words)
    check(recipe := trial_recipe(name, settings))
    while not (folder := run_folder(f"doctor-{time.strftime('%Y%m%d-%H%M%S')}")).create():
        time.sleep(0.3)
    say(f"Trying a small run in {folder.path}. Ctrl-C stops it.")
    trial = TrialRun(recipe, folder, progress, own_rate=bool(name) or "train.lr" in word_settings(settings))
    trial.run()
    report = write_report(trial)
    stages = [replace(stage, detail=without_secrets(stage.detail)) for stage in trial.stages]
    if as_json:
        machine = trial.machine.model_dump() if trial.machine else None
        checks = [replace(each, detail=without_secrets(each.detail)) for each in trial.checks]
        show_json({"machine": machine, "checks": checks, "run": folder.name, "stages": stages, "report": report})
    else:
        show("\n".join([*map(str, stages), f"The report is in {report}. Read it before you share it."]))
    results = {stage.result for stage in stages}
    return 130 if "interrupted" in results else int(results != {"ok"})
