"""The `pilot` command, which plays a few groups to see whether a recipe can learn."""

import typer

from appliance.cli.options import AsJson, RecipeWords
from appliance.cli.output import EXIT_INTERRUPTED, say, show, show_json
from appliance.errors import UserError


def pilot(words: RecipeWords = None, as_json: AsJson = False) -> None:
    """Play a few groups, and say whether the recipe can learn. `resume` then trains on them. Exits 1 unless it can."""
    from appliance.cli.follow import follow_to_end
    from appliance.cli.up import prepare_run
    from appliance.health.pilot import decode_pilot_report
    from appliance.store.reader import Reader
    from appliance.supervisor.launch import ask_to_stop, start_run

    folder, recipe = prepare_run(words or [])
    if folder.store.exists():
        with Reader(folder) as reader:
            if reader.run().step:
                raise UserError(f"The run {folder.name} has trained already.", "Choose another run.name.")
    start_run(folder, recipe, only_pilot=True)
    say(f"Started the pilot as the run {folder.name}.")
    with Reader(folder) as reader:
        try:
            follow_to_end(reader)
        except KeyboardInterrupt:
            if pid := reader.run().pid:
                ask_to_stop(pid)
            raise typer.Exit(EXIT_INTERRUPTED) from None
        run = reader.run()
        report = decode_pilot_report(reader.get("pilot"))
    # A verdict other than "go" says more than the run's error does.
    if run.error and (not report or report.verdict == "go"):
        say(f"Error: {run.error}")
        raise typer.Exit(run.exit_code)
    if not report:
        what_happened = "is paused" if run.pid else "was stopped"
        say(f"The run {run.name} {what_happened} before the pilot had a verdict.")
        raise typer.Exit(1)
    if as_json:
        show_json({"run": run.name} | vars(report))
    else:
        show("\n".join(report.lines()))
    if report.verdict != "go":
        raise typer.Exit(1)
    say(f"`appliance resume {run.name}` trains, and begins with these episodes.")
