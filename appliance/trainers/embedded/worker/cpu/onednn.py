"""Matrix products through oneDNN, on processors where it is the quicker library.

PyTorch's default, MKL, is the quicker on Intel's processors. On AMD's it is slow, and oneDNN takes its place. Only
private operators reach oneDNN, so a PyTorch that lacks them gets the default everywhere.
"""

import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_TYPICAL_ROWS = 64
"""The batch size for which oneDNN lays out a weight."""


def _is_preferred() -> bool:
    return (
        platform.machine() == "x86_64"
        and torch.backends.mkldnn.is_available()
        and b"GenuineIntel" not in Path("/proc/cpuinfo").read_bytes()
    )


@cache
def is_used() -> bool:
    """Whether oneDNN is the quicker library here, and its private operators take the arguments that we give them."""
    if not _is_preferred():
        return False
    matrix = torch.ones(2, 2)
    try:
        linear(matrix, pack(matrix))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


def pack(weight: Tensor) -> Any:
    """Return a weight in oneDNN's own layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _TYPICAL_ROWS)  # noqa: SLF001


def linear(inputs: Tensor, weight: Any) -> Tensor:
    """Return `inputs @ weight.T`, for a packed or a plain weight."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")  # noqa: SLF001
    return output
