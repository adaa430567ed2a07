"""An evaluation's folder. It holds a run store, so the commands that read a run read it too."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from appliance.errors import UserError
from appliance.evaluation.conditions import Conditions, differing_conditions
from appliance.evaluation.task_digests import TaskDigests
from appliance.recipe.schema import RUN_NAME
from appliance.store.damage import explain_damage, refuse_damaged, stored_json
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.resumable import ResumableFolder
from appliance.store.writer import Writer
from appliance.utils.hashing import digest
from appliance.utils.paths import home
from appliance.utils.text import one_line

FORMAT = 1
FACT = "evaluation"
"""The key of the `EvalDescription` in the store's `run` table. A run's own store does not have it."""

Upgrade = Callable[[Conditions, Sequence[str]], Conditions]
"""Puts an older release's conditions into today's terms, given the ids of their tasks."""


@dataclass(frozen=True)
class EvalDescription:
    """What an evaluation is to play, as its store records it: the model's label, the conditions and the task ids."""

    model: str
    conditions: Conditions
    tasks: list[str]
    samples: int
    format: int = FORMAT


def decode_description(fact: object, folder: RunFolder) -> EvalDescription:
    """Decode the `FACT` of the evaluation in `folder`."""
    values = stored_json(str(fact))
    if values["format"] > FORMAT:
        raise UserError(f"The evaluation {folder.path} comes from a newer release.", "Upgrade the appliance.")
    return EvalDescription(**values)


def evaluations_home() -> Path:
    return home() / "evals"


def evaluation_folder(name: str) -> RunFolder:
    if not re.fullmatch(RUN_NAME, name):
        raise UserError(f"{one_line(name)!r} is no name for an evaluation.", "Use letters, digits, '.', '_' and '-'.")
    return RunFolder(evaluations_home() / name)


def all_evaluations() -> list[str]:
    return sorted(store.parent.name for store in evaluations_home().glob("*/run.sqlite"))


def default_folder(parent: Path, description: EvalDescription, upgrade: Upgrade) -> RunFolder:
    """Return the folder for an evaluation without a name. It is that of any earlier work under the same conditions."""
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(description.model).name)[-60:].strip("._-") or "model"
    folder = RunFolder(parent / f"{stem}-{digest(sorted(description.conditions.items()))[:8]}")
    if folder.store.exists():
        return folder
    # An earlier release gave the same conditions another digest.
    for store in sorted(parent.glob(f"{stem}-{'[0-9a-f]' * 8}/run.sqlite")):
        with suppress(UserError), Reader(RunFolder(store.parent)) as reader:
            if _changed_conditions(reader, description, upgrade) == []:
                return reader.folder
    return folder


@contextmanager
def open_evaluation(
    folder: RunFolder, description: EvalDescription, tasks: TaskDigests, upgrade: Upgrade
) -> Iterator[Writer]:
    """Lock the evaluation's folder, and yield its store. Raises if that has episodes from other conditions."""
    folder.create()
    resumable = ResumableFolder(folder.path, f"The evaluation {folder.name}")
    with resumable.claim():
        refuse_damaged(folder.store)
        with explain_damage(folder.store), closing(Writer(folder.store)) as store:
            with Reader(folder) as reader:
                changed = _changed_conditions(reader, description, upgrade)
            resumable.refuse_changes(changed or [], "Give the same command as before, or another --name.")
            if changed is None:
                # Nothing was played, so the conditions may be new, and earlier refusals may no longer hold.
                for task in store.set_aside_reasons():
                    store.set_aside(task, "")
            store.set(evaluation=json.dumps(asdict(description)))
            store.set_task_digests(0, tasks)
            yield store


def _changed_conditions(reader: Reader, description: EvalDescription, upgrade: Upgrade) -> list[str] | None:
    """Return the conditions in which a stored evaluation differs from `description`, or None if it played nothing."""
    fact = reader.get(FACT)
    if not fact or not reader.episodes(limit=1):
        return None
    stored = decode_description(fact, reader.folder)
    changed = differing_conditions(stored.conditions, description.conditions)
    if changed and not reader.task_digests(0):
        return differing_conditions(upgrade(stored.conditions, stored.tasks), description.conditions)
    return changed
