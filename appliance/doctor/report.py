"""A trial as a Markdown file that can be attached to a bug report."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent

from appliance.doctor.secrets import REMOVED, without_secrets
from appliance.doctor.trial import TrialRun
from appliance.doctor.variables import HARMLESS, reported_variables
from appliance.recipe.loading import dump_recipe
from appliance.recipe.schema import Recipe
from appliance.store.reader import Reader
from appliance.supervisor.setup import setup_titles
from appliance.utils.files import MIB, write_atomically
from appliance.utils.text import printable
from appliance.utils.versions import versions

_LOG_LINES, _LINE_LENGTH = 200, 2000


def write_report(trial: TrialRun) -> Path:
    parts = ["# `appliance doctor --full`"]
    for title, text in _sections(trial):
        # Nothing is cut before this, since half a secret would not be recognised.
        lines = dedent(without_secrets(printable(text, len(text)))).strip().splitlines()
        lines = [printable(line, _LINE_LENGTH) for line in lines[-_LOG_LINES:]] if title.endswith(".log") else lines
        if lines:
            parts += [f"## {title}", "\n".join(f"    {line}".rstrip() for line in lines)]
    path = trial.folder.path / "report.md"
    write_atomically(path, "\n\n".join(parts) + "\n")
    return path


def _sections(trial: TrialRun) -> Iterator[tuple[str, str]]:
    yield "Stages", "\n".join(map(str, trial.stages))
    yield "Checks", "\n".join(map(str, trial.checks))
    yield "Versions", "\n".join(versions())
    if (log := trial.folder.log("supervisor")).exists():
        # What was found in Slime's stack comes early in the log, before the lines that are kept.
        yield "Stack", "".join(re.findall(r" The stack:\n((?:  .*\n)+)", _end_of(log))[-1:])
    yield "Machine", trial.machine.model_dump_json() if trial.machine else ""
    variables = reported_variables().items()
    yield "Environment", "\n".join(f"{name}={value if name in HARMLESS else REMOVED}" for name, value in variables)
    if plan := trial.plan:
        gpus = f"Trainer: {plan.trainer}. Training GPUs: {list(plan.train_gpus)}. Serving: {list(plan.serve_gpus)}."
        command = shlex.join(plan.command(trial.folder.path))
        yield "Plan", "\n".join([gpus, *setup_titles(plan).values(), *plan.estimate, *plan.notes, command])
    yield "Recipe", dump_recipe(_without_command(trial.plan.recipe if trial.plan else trial.recipe))
    if trial.folder.store.exists():
        with Reader(trial.folder) as reader:
            yield "Steps", "\n".join(f"{step.step}: {json.dumps(step.metrics)}" for step in reader.steps())
            yield "Notes", "\n".join(alert.message for alert in reader.alerts())
    for path in sorted(trial.folder.path.glob("*.log")):
        yield path.name, _end_of(path)


def _without_command(recipe: Recipe) -> Recipe:
    """The recipe without `agent.command`, which is free shell text and may hold a key in any form."""
    if not recipe.agent.command:
        return recipe
    return recipe.model_copy(update={"agent": recipe.agent.model_copy(update={"command": REMOVED})})


def _end_of(path: Path) -> str:
    """Whole lines of at most the last MiB."""
    with path.open("rb") as file:
        if file.seek(max(0, path.stat().st_size - MIB)):
            file.readline()
        return file.read().decode(errors="replace")
