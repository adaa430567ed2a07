"""What the fine-tuning process is told. It imports no torch, since the command that starts it reads this too."""

from dataclasses import dataclass

STEP = "Step "
"""Begins each line of progress."""
NOTE = "Note: "
"""Begins each other line that the user should see."""


@dataclass(frozen=True)
class Method:
    name: str
    """`sft` or `dpo`."""
    epochs: float
    lr: float
    batch_size: int
    lora_rank: int
    seed: int
    beta: float = 0.0


@dataclass(frozen=True)
class Job:
    method: Method
    model: str
    examples: str
    work: str
    out: str
    cuda: bool
