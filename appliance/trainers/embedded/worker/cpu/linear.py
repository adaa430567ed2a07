"""Frozen linear layers on a CPU, through the library that is quicker there, with weights laid out once.

PyTorch's default, MKL, is the quicker on Intel's processors. On AMD's it is slow, and oneDNN takes its place.
"""

import platform
from pathlib import Path
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

_ONEDNN = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    and b"GenuineIntel" not in Path("/proc/cpuinfo").read_bytes()
)


def usable(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32


def _packed(weight: Tensor, rows: int) -> Any:
    if _ONEDNN:
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), rows)
    return weight.detach().t().contiguous().t()


def _product(inputs: Tensor, weight: Any) -> Tensor:
    if _ONEDNN:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
        return result
    return nn.functional.linear(inputs, weight)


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
    # The weights that are left would keep the model's whole file mapped, and resident.
    for weight in model.parameters():
        weight.data = weight.data.clone() if weight.is_cpu else weight.data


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


class _AdaptedProduct(torch.autograd.Function):
    """LoRA's share is added in place. Apart, it would cost four more passes over the layer's inputs and outputs."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        narrow = (inputs @ down.t()).mul_(scale)
        context.weight, context.scale = weight, scale
        context.save_for_backward(inputs, narrow, down, up)
        return _product(inputs, weight).addmm_(narrow, up.t())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, narrow, down, up = context.saved_tensors
        gradient = gradient.contiguous()
        of_narrow = (gradient @ up).mul_(context.scale)
        of_inputs = _product(gradient, context.weight.t()).addmm_(of_narrow, down)
        return of_inputs, None, of_narrow.t() @ inputs, (narrow.t() @ gradient).t(), None


class _AdaptedLinear(lora.Linear):
    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        base = self.base_layer
        assert isinstance(base, _FrozenLinear)
        if self.disable_adapters:
            return base.forward(x)
        adapter = self.lora_A["default"].weight, self.lora_B["default"].weight, self.scaling["default"]
        result: Tensor = _AdaptedProduct.apply(x.flatten(0, -2), base.weight, *adapter)  # type: ignore[no-untyped-call]
        return (result if base.bias is None else result + base.bias).view(*x.shape[:-1], -1)


def speed_up_frozen_linears(model: nn.Module) -> None:
    """For the optimizer under LoRA. The weights stay where they are."""
    for module in model.modules():
        if type(module) is nn.Linear and not module.weight.requires_grad and usable(module.weight):
            module.__class__ = _FrozenLinear
    for module in model.modules():
        if type(module) is lora.Linear and isinstance(module.base_layer, _FrozenLinear):
            module.__class__ = _AdaptedLinear
