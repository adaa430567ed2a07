"""Writes played episodes out for fine-tuning: the solved ones, and pairs of a solved and a failed one."""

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
from appliance.health.metrics import CHEATING_FLAGS
from appliance.utils.files import write_atomically

_FORMAT = 1


@dataclass(frozen=True)
class CollectionSummary:
    """What a collection wrote, as `gym collect --json` prints it."""

    file: str
    pairs_file: str
    demonstrations: int
    pairs: int
    solved: int
    episodes: int
    unscored: int
    folder: str
    notes: list[str]


def check_out_file(out: Path, collections: Path) -> None:
    """Raise `UserError` unless `out` and its file of pairs can be written.

    A file that exists may be replaced only if it is still as one of the `collections` wrote it.
    """
    if out.suffix != ".jsonl" or out.is_dir():
        raise UserError(f"--out {out} is not the name of a JSON Lines file.", "End it in .jsonl.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {out.parent}: {error.strerror}.", "Give another --out.") from error
    for path in (out, _pairs_file(out)):
        if path.exists() and not any(collections.glob(f"*/{_marker_name(path)}")):
            raise UserError(f"{path} exists already.", "Give another --out. Nothing of yours is overwritten.")


def write_demonstrations(result: EvalResult, out: Path) -> CollectionSummary:
    """Write an evaluation's honestly solved episodes to `out` for SFT, and its pairs beside that for DPO."""
    demonstrations: list[Json] = []
    pairs: list[Json] = []
    give_up_reasons = Counter[str]()
    for task_id in sorted(result.tasks):
        all_episodes = episodes_of(result, task_id)
        give_up_reasons.update(episode.body.error for episode in all_episodes if GAVE_UP in episode.flags)
        episodes = _without_duplicates(episode for episode in all_episodes if GAVE_UP not in episode.flags)
        solved = [episode for episode in episodes if episode.reward == 1 and CHEATING_FLAGS.isdisjoint(episode.flags)]
        failed = [episode for episode in episodes if episode.reward < 1]
        metadata: Json = {"task": task_id, "model": result.model, "format": _FORMAT}
        for episode in solved:
            demonstrations += [_demonstration_row(conversation) | metadata for conversation in episode.conversations]
        for chosen, rejected in zip(solved, failed, strict=False):
            pairs.append(_pair_row(chosen.conversations[0], rejected.conversations[0]) | metadata)
    _write_rows(out, demonstrations, Path(result.folder))
    _write_rows(_pairs_file(out), pairs, Path(result.folder))

    notes = list(result.notes)
    for reason, count in give_up_reasons.most_common():
        notes.append(f"In {count} of {result.episodes} episodes there is no demonstration, because {reason}.")
    return CollectionSummary(
        file=str(out),
        pairs_file=str(_pairs_file(out)),
        demonstrations=len(demonstrations),
        pairs=len(pairs),
        solved=result.solved,
        episodes=result.episodes,
        unscored=result.unscored,
        folder=result.folder,
        notes=notes,
    )


def _pairs_file(out: Path) -> Path:
    return out.with_suffix(".pairs.jsonl")


def _write_rows(path: Path, rows: Sequence[Json], collection: Path) -> None:
    write_atomically(path, b"".join(encode_json(row) + b"\n" for row in rows).decode())
    (collection / _marker_name(path)).touch()


def _marker_name(path: Path) -> str:
    """Return the name of the empty file by which a collection remembers that it wrote this content."""
    with suppress(OSError), path.open("rb") as file:
        return f"wrote-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
    return "wrote-unreadable"


def _without_duplicates(episodes: Iterable[ScoredEpisode]) -> list[ScoredEpisode]:
    """Return the first of all episodes with the same replies. An episode without a conversation is dropped."""
    by_replies: dict[str, ScoredEpisode] = {}
    for episode in episodes:
        if episode.conversations:
            replies = [_reply_contents(conversation["messages"]) for conversation in episode.conversations]
            by_replies.setdefault(json.dumps(replies), episode)
    return list(by_replies.values())


def _reply_contents(messages: Sequence[Json]) -> list[object]:
    """Return the text and the calls of each reply, without the ids of the calls, which are random."""
    replies = (message for message in messages if message["role"] == "assistant")
    return [(reply["content"], [call["function"] for call in reply.get("tool_calls", ())]) for reply in replies]


def _demonstration_row(conversation: Json) -> Json:
    return {"messages": _mask_flawed_replies(conversation), **_tools_column(conversation)}


def _pair_row(chosen: Json, rejected: Json) -> Json:
    return {"chosen": _mask_flawed_replies(chosen), "rejected": rejected["messages"], **_tools_column(chosen)}


def _mask_flawed_replies(conversation: Json) -> list[Json]:
    """Return the messages, with weight 0 on each reply that was cut off, malformed or wrong on purpose."""
    return [
        message | {"weight": 0} if index in conversation["flawed"] else message
        for index, message in enumerate(conversation["messages"])
    ]


def _tools_column(conversation: Json) -> Json:
    return {"tools": conversation["tools"]} if conversation["tools"] else {}
