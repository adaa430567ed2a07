"""The scored episodes of an evaluation that kept transcripts."""

import json
from dataclasses import dataclass
from pathlib import Path

from appliance.evaluation.results import EvalResult
from appliance.gateway.messages import Json
from appliance.gateway.transcript import conversations_in
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.views import BodyView


@dataclass(frozen=True)
class ScoredEpisode:
    reward: float
    ending: str
    flags: list[str]
    conversations: list[Json]
    body: BodyView


def episodes_of(result: EvalResult, task: str) -> list[ScoredEpisode]:
    """Those with the fewest turns first."""
    folder = RunFolder(Path(result.folder))
    query = (
        "SELECT e.id, reward, ending, flags FROM episodes e JOIN groups g ON g.id = group_id "
        "WHERE task = ? AND reward IS NOT NULL ORDER BY turns, rollout"
    )
    with Reader(folder) as reader:
        return [
            ScoredEpisode(
                reward,
                ending,
                json.loads(flags),
                conversations_in(folder.path / f"transcripts/{key}.json"),
                reader.body(key),
            )
            for key, reward, ending, flags in reader.db.execute(query, (task,)).fetchall()
        ]
