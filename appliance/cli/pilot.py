"""`pilot`."""

import typer

from appliance.cli.output import AsJson, RecipeWords, say, show, show_json
from appliance.errors import UserError


def pilot(words: RecipeWords = None, as_json: AsJson = False) -> None:
    """Play a few groups, and say whether the recipe can learn. `resume` then trains on them. Exits 1 unless it can."""
    from appliance.cli.follow import follow_to_end
    from appliance.cli.up import named, prepared
    from appliance.health.pilot import stored_report
    from appliance.store.reader import Reader
    from appliance.supervisor.launch import ask_to_stop, start_run

    folder, recipe = prepared(words or [])
    if folder.store.exists():
        with Reader(folder) as reader:
            if reader.run().step:
                raise UserError(f"The run {folder.name} has trained already.", "Choose another run.name.")
    start_run(folder, named(recipe, folder), only_pilot=True)
    say(f"Started the pilot as the run {folder.name}.")
    with Reader(folder) as reader:
        try:
            follow_to_end(reader)
        except KeyboardInterrupt:
            if pid := reader.run().pid:
                ask_to_stop(pid)
            raise typer.Exit(130) from None
        run, report = reader.run(), stored_report(reader.get("pilot"))
    if run.error and not (report and report.verdict != "go"):
        say(f"Error: {run.error}")
        raise typer.Exit(run.exit_code)
    if not report:
        say(f"The run {run.name} {'is paused' if run.pid else 'was stopped'} before the pilot had a verdict.")
        raise typer.Exit(1)
    if as_json:
        show_json({"run": run.name} | vars(report))
    else:
        show("\n".join(report.lines()))
    if report.verdict != "go":
        raise typer.Exit(1)
    say(f"`appliance resume {run.name}` trains, and begins with these episodes.")
