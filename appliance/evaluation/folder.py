"""An evaluation's folder. It holds a run store, so the commands that read a run read it too."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from appliance.errors import UserError
from appliance.evaluation.conditions import Conditions, differing
from appliance.evaluation.target import EvalTarget
from appliance.evaluation.task_digests import TaskDigests
from appliance.recipe.schema import RUN_NAME
from appliance.records import Task
from appliance.store.damage import explaining_damage, refuse_damaged, stored_json
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.resumable import ResumableFolder
from appliance.store.writer import Writer
from appliance.utils.hashing import digest
from appliance.utils.paths import home
from appliance.utils.text import one_line

FORMAT = 1
FACT = "evaluation"

Upgrade = Callable[[Conditions, Sequence[str]], Conditions]
"""Puts an older release's conditions into today's terms, given the ids of their tasks."""


@dataclass(frozen=True)
class EvalDescription:
    """What the store's `run` table says of an evaluation."""

    model: str
    conditions: Conditions
    tasks: list[str]
    samples: int
    format: int = FORMAT


def described(subject: EvalTarget, conditions: Conditions, tasks: Sequence[Task], samples: int) -> EvalDescription:
    return EvalDescription(subject.label, conditions, [task.id for task in tasks], samples)


def description_in(fact: object, folder: RunFolder) -> EvalDescription:
    found = stored_json(str(fact))
    if found["format"] > FORMAT:
        raise UserError(f"The evaluation {folder.path} comes from a newer release.", "Upgrade the appliance.")
    return EvalDescription(**found)


def evaluations_home() -> Path:
    return home() / "evals"


def evaluation_folder(name: str) -> RunFolder:
    if not re.fullmatch(RUN_NAME, name):
        raise UserError(f"{one_line(name)!r} is no name for an evaluation.", "Use letters, digits, '.', '_' and '-'.")
    return RunFolder(evaluations_home() / name)


def all_evaluations() -> list[str]:
    return sorted(store.parent.name for store in evaluations_home().glob("*/run.sqlite"))


def default_folder(place: Path, description: EvalDescription, upgrade: Upgrade) -> RunFolder:
    """The folder in `place` of an evaluation without a name. It is that of earlier work under the same conditions."""
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(description.model).name)[-60:].strip("._-") or "model"
    own = RunFolder(place / f"{stem}-{digest(sorted(description.conditions.items()))[:8]}")
    if own.store.exists():
        return own
    # An earlier release gave the same conditions another digest.
    for store in sorted(place.glob(f"{stem}-{'[0-9a-f]' * 8}/run.sqlite")):
        with suppress(UserError), Reader(RunFolder(store.parent)) as reader:
            if _changed_conditions(reader, description, upgrade) == []:
                return reader.folder
    return own


@contextmanager
def open_evaluation(
    folder: RunFolder, description: EvalDescription, tasks: TaskDigests, upgrade: Upgrade
) -> Iterator[Writer]:
    """The evaluation's store, locked. It is refused if it has episodes from other conditions."""
    folder.create()
    resumable = ResumableFolder(folder.path, f"The evaluation {folder.name}")
    with resumable.claim():
        refuse_damaged(folder.store)
        with explaining_damage(folder.store), closing(Writer(folder.store)) as store:
            with Reader(folder) as reader:
                changed = _changed_conditions(reader, description, upgrade)
            resumable.refuse_changes(changed or [], "Give the same command as before, or another --name.")
            if changed is None:
                for task in store.set_aside_reasons():
                    store.set_aside(task, "")
            store.set(evaluation=json.dumps(asdict(description)))
            store.set_task_digests(0, tasks)
            yield store


def _changed_conditions(reader: Reader, description: EvalDescription, upgrade: Upgrade) -> list[str] | None:
    """The conditions in which a stored evaluation differs from `description`, or None if it has played nothing."""
    if not ((fact := reader.get(FACT)) and reader.episodes(limit=1)):
        return None
    stored = description_in(fact, reader.folder)
    changed = differing(stored.conditions, description.conditions)
    if changed and not reader.task_digests(0):
        return differing(upgrade(stored.conditions, stored.tasks), description.conditions)
    return changed
