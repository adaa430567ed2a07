"""Writes a smoke run's report: a Markdown file without secrets, which can be attached to a bug report."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent

from appliance.doctor.secrets import REMOVED, without_secrets
from appliance.doctor.smoke_run import SmokeRun
from appliance.doctor.variables import HARMLESS, reported_variables
from appliance.recipe.loading import dump_recipe
from appliance.recipe.schema import Recipe
from appliance.store.reader import Reader
from appliance.supervisor.setup import setup_titles
from appliance.trainers.base import Plan
from appliance.utils.files import MIB, write_atomically
from appliance.utils.text import printable
from appliance.utils.versions import versions

_LOG_LINES = 200
_LOG_LINE_LENGTH = 2000


def write_report(smoke_run: SmokeRun) -> Path:
    """Write report.md into the run's folder, and return its path."""
    parts = ["# `appliance doctor --full`"]
    for title, text in _sections(smoke_run):
        # Secrets are removed before anything is cut, since half a secret would not be recognised.
        safe_text = without_secrets(printable(text, len(text)))
        lines = dedent(safe_text).strip().splitlines()
        if title.endswith(".log"):
            lines = [printable(line, _LOG_LINE_LENGTH) for line in lines[-_LOG_LINES:]]
        if lines:
            parts += [f"## {title}", "\n".join(f"    {line}".rstrip() for line in lines)]
    path = smoke_run.folder.path / "report.md"
    write_atomically(path, "\n\n".join(parts) + "\n")
    return path


def _sections(smoke_run: SmokeRun) -> Iterator[tuple[str, str]]:
    """The title and the text of each section."""
    folder = smoke_run.folder
    plan = smoke_run.plan
    yield "Stages", "\n".join(map(str, smoke_run.stages))
    yield "Checks", "\n".join(map(str, smoke_run.checks))
    yield "Versions", "\n".join(versions())
    yield "Stack", _stack_versions(folder.log("supervisor"))
    yield "Machine", smoke_run.machine.model_dump_json() if smoke_run.machine else ""
    variables = reported_variables().items()
    yield "Environment", "\n".join(f"{name}={value if name in HARMLESS else REMOVED}" for name, value in variables)
    if plan:
        yield "Plan", _plan_text(plan, folder.path)
    yield "Recipe", dump_recipe(_without_command(plan.recipe if plan else smoke_run.recipe))
    if folder.store.exists():
        with Reader(folder) as reader:
            yield "Steps", "\n".join(f"{step.step}: {json.dumps(step.metrics)}" for step in reader.steps())
            yield "Notes", "\n".join(alert.message for alert in reader.alerts())
    for path in sorted(folder.path.glob("*.log")):
        yield path.name, _read_tail(path)


def _stack_versions(log: Path) -> str:
    """The versions found in the trainer's GPU stack. They come early in the log, before the lines that are kept."""
    if not log.exists():
        return ""
    listings: list[str] = re.findall(r" The stack:\n((?:  .*\n)+)", _read_tail(log))
    return listings[-1] if listings else ""


def _plan_text(plan: Plan, folder: Path) -> str:
    gpus = f"Trainer: {plan.trainer}. Training GPUs: {list(plan.train_gpus)}. Serving: {list(plan.serve_gpus)}."
    command = shlex.join(plan.command(folder))
    return "\n".join([gpus, *setup_titles(plan).values(), *plan.estimate, *plan.notes, command])


def _without_command(recipe: Recipe) -> Recipe:
    """The recipe without `agent.command`, which is free shell text and may hold a key in any form."""
    if not recipe.agent.command:
        return recipe
    return recipe.model_copy(update={"agent": recipe.agent.model_copy(update={"command": REMOVED})})


def _read_tail(path: Path) -> str:
    """Read the whole lines in a file's last MiB."""
    with path.open("rb") as file:
        start = path.stat().st_size - MIB
        if start > 0:
            file.seek(start)
            file.readline()
        return file.read().decode(errors="replace")
