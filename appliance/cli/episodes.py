"""`episodes`."""

from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import AsJson, RunName, show, show_json, show_table
from appliance.errors import UserError

if TYPE_CHECKING:
    from appliance.store.reader import Reader


def _count(value: int | None) -> int | None:
    if value is not None and not 0 <= value < 2**62:
        raise typer.BadParameter("It is negative, or too large.")
    return value


def episodes(
    run: RunName = None,
    episode: Annotated[
        int | None, typer.Option("--id", callback=_count, metavar="N", help="Show one episode in full.")
    ] = None,
    step: Annotated[int | None, typer.Option(callback=_count, metavar="N", help="Only this step's episodes.")] = None,
    task: Annotated[str | None, typer.Option(help="Only this task's episodes.")] = None,
    limit: Annotated[
        int | None, typer.Option(callback=_count, metavar="N", help="The newest N. Default: 50; in JSON, all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List a run's episodes, or show one with its turns, patch and test output."""
    from appliance.store.folder import find_run
    from appliance.store.reader import Reader

    with Reader(find_run(run)) as reader:
        if episode is not None:
            return _show_one(reader, episode, as_json)
        found = reader.episodes((0 if as_json else 50) if limit is None else limit, step, task)
    if as_json:
        return show_json(found)
    rows = [
        (
            *(each.id, "voided" if each.voided else each.kind, each.step, each.task, each.ending or each.phase),
            *(each.turns, each.reward, None if each.advantage is None else f"{each.advantage:+.2f}"),
            " ".join([each.error_class, *each.flags]),
        )
        for each in found
    ]
    return show_table(("ID", "KIND", "STEP", "TASK", "ENDING", "TURNS", "REWARD", "ADVANTAGE", "NOTES"), rows)


def _show_one(reader: "Reader", episode_id: int, as_json: bool) -> None:
    view = reader.episode(episode_id)
    if view is None:
        raise UserError(
            f"The run {reader.folder.name} has no episode {episode_id}.", "`appliance episodes` lists them."
        )
    body, turns = reader.body(episode_id), reader.turns(episode_id)
    if as_json:
        return show_json(vars(view) | vars(body) | {"transcript": turns})
    show(f"Episode {view.id} on {view.task}: {view.ending or view.phase}, reward {view.reward}")
    sections = []
    for turn in turns:
        sections += [(message.role, message.content) for message in turn.messages]
        sections.append((f"model ({len(turn.completion_ids)} tokens sampled, version {turn.versions[0]})", turn.reply))
    for title, text in [*sections, ("patch", body.patch), ("tests", body.test_output), ("error", body.error)]:
        if text:
            show(f"\n--- {title} ---\n{text.rstrip()}")
    return None
