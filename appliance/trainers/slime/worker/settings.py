"""What the Slime worker is told when it starts."""

from dataclasses import dataclass

from appliance.trainers.schedule import Schedule

_LOGITS_AT_ONCE = 1 << 27


def slice_positions(vocabulary_per_gpu: int) -> int:
    """How many positions' logits a training GPU computes at once."""
    return max(1, _LOGITS_AT_ONCE // vocabulary_per_gpu)


@dataclass(frozen=True)
class SlimeSettings:
    """The Slime worker's settings besides Slime's own flags, as `trainer.json` holds them."""

    folder: str
    sockets: str
    context: int
    updates_per_step: int
    keep_checkpoints: int
    schedule: Schedule
    dual_clip: float
    has_linear_attention: bool = False
    cluster: str = ""
    """The address of the Ray cluster whose nodes Slime uses. Without one it starts a private Ray."""
    variables: tuple[str, ...] = ()
    """The names of the variables in the driver's environment that the other nodes need too."""
