"""What the supervisor tells a trainer when it starts it."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class LossSettings:
    """The settings of the policy loss. Each is the recipe's key of the same name under [train]."""

    temperature: float = 1.0
    clip_low: float = 0.2
    clip_high: float = 0.28
    kl: float = 0.0
    importance_cap: float = 2.0
    ratio: str = "token"
    dual_clip: float = 0.0


@dataclass(frozen=True)
class Schedule:
    """The learning rate's schedule. It goes by the step, since a counter would miss the steps that send no command."""

    steps: int = 1
    warmup_steps: int = 0
    decay: str = "none"

    def share(self, step: int) -> float:
        """Return a step's share of the full rate. Steps count from 1, and neither the first nor the last gets 0."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        progress = min(1, (step - 1 - self.warmup_steps) / max(1, self.steps - self.warmup_steps))
        return {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[self.decay]


@dataclass(frozen=True)
class EmbeddedSettings:
    """The embedded worker's settings, as `trainer.json` holds them."""

    model: str
    folder: str
    """The run's folder, which gets `checkpoints` and `model`."""
    sockets: str
    """A private folder with `supervisor.sock`, where the trainer may put its own socket."""
    device: str = "cpu"
    context: int = 4096
    seed: int = 0
    lr: float = 1e-5
    lora_rank: int = 16
    updates_per_step: int = 1
    max_grad_norm: float = 1.0
    keep_checkpoints: int = 2
    loss: LossSettings = LossSettings()
    adam_beta2: float = 0.99
    weight_decay: float = 0.0
    schedule: Schedule = Schedule()
    bfloat16: bool = False
    lora_layers: int = 0
    on_policy: bool = False
    """Whether sampling waits for each update, so that the sampler has no use for its cache during training."""
    serve_only: bool = False
    """Whether only the engine runs, as for `eval`. No second copy of the model is loaded for training."""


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
    cluster: str = ""
    """The address of the Ray cluster whose nodes Slime uses. Without one it starts a private Ray."""
    variables: tuple[str, ...] = ()
    """The names of the variables in the driver's environment that the other nodes need too."""
