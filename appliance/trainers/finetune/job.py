"""What the fine-tuning process is told. It imports no torch, since the command that starts it reads this too."""

from dataclasses import dataclass

STEP_PREFIX = "Step "
"""The start of each line of progress."""
NOTE_PREFIX = "Note: "
"""The start of each other line that the user should see."""


@dataclass(frozen=True)
class Method:
    """A fine-tuning method and its hyperparameters. Its `repr` goes into the name of the folder that is resumed."""

    name: str
    """`sft` or `dpo`."""
    epochs: float
    lr: float
    batch_size: int
    lora_rank: int
    seed: int
    beta: float = 0.0


@dataclass(frozen=True)
class FinetuneJob:
    """One fine-tuning job: its method, and the paths of its model, examples, checkpoints and result."""

    method: Method
    model: str
    examples: str
    work: str
    out: str
    cuda: bool
