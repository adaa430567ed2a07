"""The `compare` command, which tests whether two scores really differ."""

from typing import Annotated

import typer

from appliance.cli.options import AsJson
from appliance.cli.output import score_and_interval, show, show_json, show_table


def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="An evaluation, RUN or RUN:STEP.")],
    second: Annotated[
        str | None, typer.Argument(metavar="B", help="Another. Without it: the run's first evaluation and its last.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether B really scores higher than A, on the tasks that they share."""
    from appliance.evaluation.compare import compare_scores, load_scores

    comparison = compare_scores(*load_scores(first, second))
    if as_json:
        show_json(comparison)
        return
    change = comparison.difference
    rows = [(side.name, *score_and_interval(side.pass_at_1)) for side in (comparison.a, comparison.b) if side.pass_at_1]
    rows.append(("difference", f"{100 * change.value:+.1f}", f"{100 * change.low:+.1f} to {100 * change.high:+.1f}"))
    show_table(("", "PASS@1", "95% INTERVAL"), rows)
    better = len(comparison.better_on)
    worse = len(comparison.worse_on)
    show(f"Of {change.tasks} shared tasks, {better} went up and {worse} went down.")
    for warning in comparison.warnings:
        show(f"Warning: {warning}")
    if comparison.verdict == "unclear":
        show("The difference could be chance. More tasks or samples would narrow the interval.")
    else:
        show(f"{comparison.b.name} is {comparison.verdict} than {comparison.a.name}.")
