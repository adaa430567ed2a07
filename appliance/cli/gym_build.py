"""The `gym build` command, which makes tasks from the user's own projects."""

import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.options import AsJson, Endpoint, EndpointModel, Jobs
from appliance.cli.output import progress_printer, say, show, show_json
from appliance.cli.resumable import pop_secret, run_interruptibly
from appliance.cli.tasks import parse_sandbox_settings
from appliance.errors import UserError
from appliance.utils.text import one_line

if TYPE_CHECKING:
    from appliance.gym.build.results import GymSummary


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
        str,
        typer.Option(
            metavar="LIST",
            help="Of history, model and injected, which are the default, and reverted, agent, removed_body and "
            "combined. model and agent need --endpoint.",
        ),
    ] = "",
    difficulty: Annotated[
        int | None,
        typer.Option(
            min=1, max=3, metavar="N", help="For reverted, agent, removed_body and combined. Default: all three."
        ),
    ] = None,
    easy: Annotated[
        bool, typer.Option("--easy", help="Inject only one-token bugs into short functions, for training on a CPU.")
    ] = False,
    endpoint: Endpoint = None,
    model: EndpointModel = None,
    describe: Annotated[bool, typer.Option("--describe", help="The model writes the problem statements.")] = False,
    jobs: Jobs = 0,
    as_json: AsJson = False,
) -> None:
    """Write a task file and a recipe for projects, which are never changed. Repeat the command to resume."""
    from appliance.gateway.clients.openai import KEY_VARIABLE, base_url
    from appliance.gym.build import builder
    from appliance.gym.build.candidates import LEVELS

    settings = [word for word in words if re.match(r"[\w.-]+=", word) and not os.path.exists(word)]
    parse_sandbox_settings(settings)
    projects = [word for word in words if word not in settings]
    if not projects:
        raise UserError("No project is named.", "Give a folder, a git URL or a source distribution.")
    bug_sources = _choose_sources(sources, easy=easy, endpoint=endpoint, model=model, describe=describe)
    if difficulty:
        _require_graded_source(bug_sources)
    request = builder.BuildOptions(
        projects=projects,
        hold_out=hold_out or [],
        out=out,
        limit=limit,
        jobs=jobs,
        sources=bug_sources,
        install=install,
        test=test,
        settings=settings,
        endpoint="" if endpoint is None else base_url(endpoint),
        model=model or "",
        key=pop_secret(KEY_VARIABLE),
        describe=describe,
        easy=easy,
        difficulties=[difficulty] if difficulty else LEVELS,
    )
    gym = run_interruptibly(builder.build(request, progress_printer(), say))
    if as_json:
        show_json(gym)
    else:
        _show_gym(gym)


def _choose_sources(sources: str, *, easy: bool, endpoint: str | None, model: str | None, describe: bool) -> list[str]:
    """The sources of bugs that the options ask for. Raises `UserError` if the options contradict each other."""
    from appliance.gym.build.sources.catalog import DEFAULT_SOURCES, MODEL_SOURCES, SOURCES

    names = [name.strip() for name in sources.split(",") if name.strip()]
    for name in names:
        if name not in SOURCES:
            raise UserError(f"--sources has no source {one_line(name)!r}.", f"Choose from {', '.join(SOURCES)}.")
    wants_model = endpoint is not None or model or describe or any(name in MODEL_SOURCES for name in names)
    if wants_model and (endpoint is None or not model):
        raise UserError("A model needs both --endpoint and --model.", "Give both, with the name that the server knows.")
    if easy:
        if set(names) - {"injected"}:
            raise UserError("--easy makes only injected bugs.", "Leave --sources out.")
        return ["injected"]
    return names or [name for name in DEFAULT_SOURCES if model or name not in MODEL_SOURCES]


def _require_graded_source(sources: list[str]) -> None:
    from appliance.gym.build.sources.catalog import GRADED_SOURCES

    if set(sources).isdisjoint(GRADED_SOURCES):
        raise UserError(
            f"--difficulty does not apply to {' or '.join(sources)} bugs.",
            f"Leave it out, or give --sources some of {', '.join(GRADED_SOURCES)}.",
        )


def _counts_text(counts: dict[str, int]) -> str:
    return ", ".join(f"{name}: {count}" for name, count in counts.items())


def _show_gym(gym: "GymSummary") -> None:
    show(f"Admitted: {gym.tasks} tasks in {gym.functions} functions ({_counts_text(gym.origins)}).")
    splits = {"train": gym.tasks - gym.held_out - gym.unseen, "test": gym.held_out, "unseen": gym.unseen}
    show(f"By split: {_counts_text(splits)}.")
    if len(gym.projects) > 1:
        by_project = {project.name: project.tasks for project in gym.projects}
        show(f"By project: {_counts_text(by_project)}.")
    if gym.left_out:
        show(f"Left out, because {_counts_text(gym.left_out)}.")
    for note in gym.notes:
        show(f"Note: {note}")
    show(f"The tasks are in {gym.task_file}")
    show(f"Train on them with `appliance up {shlex.quote(gym.recipe)}`")
    if gym.unseen:
        show("Then score the projects of --hold-out with `appliance eval RUN eval.split=unseen`")
