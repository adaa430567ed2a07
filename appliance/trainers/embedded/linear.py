"""Frozen linear layers through oneDNN, with weights laid out once.

PyTorch's default on a CPU lays the weight out again for every product, and is slow on AMD processors.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn


def usable(weight: Tensor) -> bool:
    return weight.is_cpu and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()


def _packed(weight: Tensor, rows: int) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), rows)


def _product(inputs: Tensor, packed: Any) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], "")
    return result


class PackedLinear(nn.Module):
    """For the sampler. It keeps only the packed copy."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self.load(linear.weight)

    def load(self, weight: Tensor) -> None:
        self._packed = _packed(weight, 64)

    def forward(self, inputs: Tensor) -> Tensor:
        result = _product(inputs, self._packed)
        return result if self.bias is None else result + self.bias


def pack_linears(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Linear and usable(child.weight):
                setattr(module, name, PackedLinear(child))


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return _product(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _product(gradient.contiguous(), context.weight.t()), None


class _FrozenLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        result: Tensor = _FrozenProduct.apply(input, self.weight)  # type: ignore[no-untyped-call]
        return result if self.bias is None else result + self.bias


def speed_up_frozen_linears(model: nn.Module) -> None:
    """For the optimizer under LoRA. The weights stay where they are."""
    for module in model.modules():
        if type(module) is nn.Linear and not module.weight.requires_grad and usable(module.weight):
            module.__class__ = _FrozenLinear
