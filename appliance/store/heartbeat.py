"""What a live supervisor says of itself each second. It is overwritten, and is no part of a run's history."""

import json
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class EpisodeStatus:
    pid: int | None
    """The process that holds the episode's sandbox."""
    command: str
    sampling: bool


@dataclass(frozen=True)
class Heartbeat:
    time: float
    requests: int = 0
    updating: bool = False
    """Whether new requests are held back for a weight update."""
    free_bytes: int = 0
    bytes_per_second: float | None = None
    """How fast the free space has been shrinking, once there is enough history to say."""
    episodes: dict[int, EpisodeStatus] = field(default_factory=dict)

    def encoded(self) -> str:
        return json.dumps(asdict(self))


def decode_heartbeat(text: object) -> Heartbeat | None:
    try:
        values = json.loads(str(text))
        return Heartbeat(
            **values | {"episodes": {int(key): EpisodeStatus(**each) for key, each in values["episodes"].items()}}
        )
    except (ValueError, TypeError, LookupError):
        return None
