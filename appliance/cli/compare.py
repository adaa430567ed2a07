"""`compare`."""

from typing import Annotated

import typer

from appliance.cli.evaluate import percentages
from appliance.cli.output import AsJson, show, show_json, show_table


def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="An evaluation, RUN or RUN:STEP.")],
    second: Annotated[
        str | None, typer.Argument(metavar="B", help="Another. Without it: the run's first evaluation and its last.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether B really scores higher than A, on the tasks that they share."""
    from appliance.evaluation.compare import compare_scores, load_scores

    found = compare_scores(*load_scores(first, second))
    if as_json:
        return show_json(found)
    a, b, change = found.a, found.b, found.difference
    rows = [(each.name, *percentages(each.pass_at_1)) for each in (a, b) if each.pass_at_1]
    points = [f"{100 * each:+.1f}" for each in (change.value, change.low, change.high)]
    show_table(("", "PASS@1", "95% INTERVAL"), [*rows, ("difference", points[0], f"{points[1]} to {points[2]}")])
    show(f"Of {change.tasks} shared tasks, {len(found.better_on)} went up and {len(found.worse_on)} went down.")
    for warning in found.warnings:
        show(f"Warning: {warning}")
    if found.verdict == "unclear":
        return show("The difference could be chance. More tasks or samples would narrow the interval.")
    return show(f"{b.name} is {found.verdict} than {a.name}.")
