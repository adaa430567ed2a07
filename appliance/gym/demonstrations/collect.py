"""From played episodes to files for fine-tuning: the solved ones, and pairs of a solved and a failed one."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import UserError
from appliance.evaluation.results import EvalResult
from appliance.evaluation.transcripts import ScoredEpisode, episodes_of
from appliance.gateway.clients.openai_wire import encode_json
from appliance.gateway.messages import Json
from appliance.gym.demonstrations.expert.policy import GAVE_UP
from appliance.utils.files import write_atomically

_FORMAT = 1
_CHEATING = {"touches_tests", "touches_test_setup", "forged_output", "tampers_with_runner"}


@dataclass(frozen=True)
class Collected:
    file: str
    pairs_file: str
    demonstrations: int
    pairs: int
    solved: int
    episodes: int
    unscored: int
    folder: str
    notes: list[str]


def pairs_file(out: Path) -> Path:
    return out.with_suffix(".pairs.jsonl")


def refuse_foreign(out: Path, collections: Path) -> None:
    """A file is replaced only if it is as a collection wrote it."""
    if out.suffix != ".jsonl" or out.is_dir():
        raise UserError(f"--out {out} is not the name of a JSON Lines file.", "End it in .jsonl.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {out.parent}: {error.strerror}.", "Give another --out.") from error
    for path in filter(Path.exists, (out, pairs_file(out))):
        if not any(collections.glob(f"*/wrote-{_digest(path)}")):
            raise UserError(f"{path} exists already.", "Give another --out. Nothing of yours is overwritten.")


def write_demonstrations(result: EvalResult, out: Path) -> Collected:
    rows, pairs = list[Json](), list[Json]()
    given_up = Counter[str]()
    for task in sorted(result.tasks):
        played = episodes_of(result, task)
        given_up.update(each.body.error for each in played if GAVE_UP in each.flags)
        episodes = _distinct(each for each in played if GAVE_UP not in each.flags)
        solved = [each for each in episodes if each.reward == 1 and _CHEATING.isdisjoint(each.flags)]
        failed = [each for each in episodes if each.reward < 1]
        facts = {"task": task, "model": result.model, "format": _FORMAT}
        for conversation in (conversation for each in solved for conversation in each.conversations):
            rows.append({"messages": _without_flaws(conversation), **_tools(conversation), **facts})
        for good, bad in zip(solved, failed, strict=False):
            chosen, rejected = good.conversations[0], bad.conversations[0]
            pairs.append(
                {"chosen": _without_flaws(chosen), "rejected": rejected["messages"], **_tools(chosen), **facts}
            )
    for path, lines in ((out, rows), (pairs_file(out), pairs)):
        write_atomically(path, b"".join(encode_json(line) + b"\n" for line in lines).decode())
        Path(result.folder, f"wrote-{_digest(path)}").touch()
    counts = (len(rows), len(pairs), result.solved, result.episodes, result.unscored)
    notes = [
        f"In {count} of {result.episodes} episodes there is no demonstration, because {why}."
        for why, count in given_up.most_common()
    ]
    return Collected(str(out), str(pairs_file(out)), *counts, result.folder, [*result.notes, *notes])


def _distinct(episodes: Iterable[ScoredEpisode]) -> list[ScoredEpisode]:
    found: dict[str, ScoredEpisode] = {}
    for each in episodes:
        if each.conversations:
            found.setdefault(json.dumps([_said(one["messages"]) for one in each.conversations]), each)
    return list(found.values())


def _said(messages: Sequence[Json]) -> list[object]:
    """The ids of calls are random."""
    replies = (each for each in messages if each["role"] == "assistant")
    return [(each["content"], [call["function"] for call in each.get("tool_calls", ())]) for each in replies]


def _without_flaws(conversation: Json) -> list[Json]:
    """A reply that was cut off, malformed or wrong on purpose stays in the conversation, but is not to be learnt."""
    messages = enumerate(conversation["messages"])
    return [each | {"weight": 0} if place in conversation["flawed"] else each for place, each in messages]


def _tools(conversation: Json) -> Json:
    return {"tools": conversation["tools"]} if conversation["tools"] else {}


def _digest(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return "unreadable"
