"""`gym build`."""

import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import AsJson, progress_lines, say, show, show_json
from appliance.cli.resumable import Endpoint, EndpointModel, resumably, secret
from appliance.cli.task_checks import Jobs
from appliance.cli.tasks import only_sandbox_settings
from appliance.errors import UserError
from appliance.utils.text import one_line

if TYPE_CHECKING:
    from appliance.gym.build.results import Gym

app = typer.Typer(help="Make tasks from your own repository, and improve an agent on them.", no_args_is_help=True)


@app.command()
def build(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="PROJECT... [sandbox.KEY=VALUE]",
            help="Python projects, each a folder, a git URL or a source distribution, and sandbox settings.",
        ),
    ],
    hold_out: Annotated[
        list[str] | None, typer.Option(metavar="PROJECT", help="Never train on it. Its tasks get the split `unseen`.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The task file. Default: in the state folder.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="Tasks from each project.")] = 200,
    install: Annotated[str | None, typer.Option(metavar="COMMAND", help="How to install the project.")] = None,
    test: Annotated[str, typer.Option(metavar="COMMAND", help="How to run its tests, with pytest or unittest.")] = "",
    sources: Annotated[
        str, typer.Option(metavar="LIST", help="Of history, injected and model. Default: all; model needs --endpoint.")
    ] = "",
    easy: Annotated[
        bool, typer.Option("--easy", help="Inject only one-token bugs into short functions, for training on a CPU.")
    ] = False,
    endpoint: Endpoint = None,
    model: EndpointModel = None,
    describe: Annotated[bool, typer.Option("--describe", help="The model writes the problem statements.")] = False,
    jobs: Jobs = 0,
    as_json: AsJson = False,
) -> None:
    """Write a task file and a recipe for projects, which are never changed. The same command again goes on."""
    from appliance.gateway.clients.openai import KEY_VARIABLE, base_url
    from appliance.gym.build import builder
    from appliance.gym.build.project_builder import SOURCES

    settings = [word for word in words if re.match(r"[\w.-]+=", word) and not os.path.exists(word)]
    only_sandbox_settings(settings)
    projects = [word for word in words if word not in settings]
    if not projects:
        raise UserError("No project is named.", "Give a folder, a git URL or a source distribution.")
    named = [name.strip() for name in sources.split(",") if name.strip()]
    if wrong := [name for name in named if name not in SOURCES]:
        raise UserError(f"--sources has no source {one_line(wrong[0])!r}.", "Choose from history, injected and model.")
    if (endpoint is None) == bool(model) or (not model and (describe or "model" in named)):
        raise UserError("A model needs both --endpoint and --model.", "Give both, with the name that the server knows.")
    if easy and set(named) - {"injected"}:
        raise UserError("--easy makes only injected bugs.", "Leave --sources out.")
    named = ["injected"] if easy else named
    chosen = named or [name for name in SOURCES if model or name != "model"]
    url, key = base_url(endpoint) if endpoint is not None else "", secret(KEY_VARIABLE)
    request = builder.Request(
        projects=projects,
        hold_out=hold_out or [],
        out=out,
        limit=limit,
        jobs=jobs,
        sources=chosen,
        install=install,
        test=test,
        settings=settings,
        endpoint=url,
        model=model or "",
        key=key,
        describe=describe,
        easy=easy,
    )
    (show_json if as_json else _show)(resumably(builder.build(request, progress_lines(), say)))


def _show(gym: "Gym") -> None:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{name}: {count}" for name, count in counts.items())

    show(f"Admitted: {gym.tasks} tasks in {gym.functions} functions ({listed(gym.origins)}).")
    splits = {"train": gym.tasks - gym.held_out - gym.unseen, "test": gym.held_out, "unseen": gym.unseen}
    show(f"By split: {listed(splits)}.")
    if len(gym.projects) > 1:
        show(f"By project: {listed({each.name: each.tasks for each in gym.projects})}.")
    if gym.left_out:
        show(f"Left out, because {listed(gym.left_out)}.")
    for note in gym.notes:
        show(f"Note: {note}")
    show(f"The tasks are in {gym.task_file}")
    show(f"Train on them with `appliance up {shlex.quote(gym.recipe)}`")
    if gym.unseen:
        show(f"Then score the {gym.unseen} tasks of --hold-out with `appliance eval RUN eval.split=unseen`")
