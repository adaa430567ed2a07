"""The scored episodes of an evaluation that kept transcripts."""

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
    """A played episode with its reward and whole transcript, from which demonstrations and skills are made."""

    reward: float
    ending: str
    flags: list[str]
    conversations: list[Json]
    body: BodyView


def episodes_of(result: EvalResult, task: str) -> list[ScoredEpisode]:
    """Return the scored episodes of one task, those with the fewest turns first."""
    folder = RunFolder(Path(result.folder))
    with Reader(folder) as reader:
        episodes = sorted(reader.scored_episodes(task), key=lambda episode: (episode.turns, episode.rollout))
        return [
            ScoredEpisode(
                reward=episode.reward or 0.0,
                ending=episode.ending or "",
                flags=episode.flags,
                conversations=conversations_in(folder.path / f"transcripts/{episode.id}.json"),
                body=reader.body(episode.id),
            )
            for episode in episodes
        ]
