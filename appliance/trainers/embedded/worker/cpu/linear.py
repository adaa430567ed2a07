"""Frozen linear layers on a CPU, through the library that is quicker there, with weights laid out once."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from appliance.trainers.embedded.worker.cpu import onednn


def _pack(weight: Tensor) -> Any:
    if onednn.is_used():
        return onednn.pack(weight)
    return weight.detach().t().contiguous().t()


def _linear(inputs: Tensor, weight: Any) -> Tensor:
    if onednn.is_used():
        return onednn.linear(inputs, weight)
    return nn.functional.linear(inputs, weight)


def _is_cpu_float32(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32


class PackedLinear(nn.Module):
    """A linear layer for the sampler. It keeps its weight only in the layout that the matrix library prefers."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self._packed_weight = _pack(linear.weight)

    def load(self, weight: Tensor) -> None:
        """Overwrite the weight in place. New ones would scatter over the heap, and keep it from shrinking."""
        self._packed_weight.copy_(_pack(weight))

    def forward(self, inputs: Tensor) -> Tensor:
        output = _linear(inputs, self._packed_weight)
        return output if self.bias is None else output + self.bias


def pack_linears(model: nn.Module) -> None:
    """Replace the linear layers of the sampler's model with `PackedLinear`, if it is in float32 on a CPU."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Linear and _is_cpu_float32(child.weight):
                setattr(module, name, PackedLinear(child))
    # The weights that are left would keep the model's whole file mapped, and resident.
    for weight in model.parameters():
        if weight.is_cpu:
            weight.data = weight.data.clone()


class _FrozenProduct(torch.autograd.Function):
    """The product with a weight that needs no gradient."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return _linear(inputs, weight)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _linear(grad_output.contiguous(), context.weight.t()), None


class _FrozenLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = _FrozenProduct.apply(input, self.weight)  # type: ignore[no-untyped-call]
        return output if self.bias is None else output + self.bias


class _LoraProduct(torch.autograd.Function):
    """The product with a frozen weight and its LoRA adapter.

    The adapter's share is added in place. Apart, it would cost four more passes over the layer's inputs and outputs.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
        low_rank = (inputs @ lora_a.t()).mul_(scale)
        context.weight = weight
        context.scale = scale
        context.save_for_backward(inputs, low_rank, lora_a, lora_b)
        return _linear(inputs, weight).addmm_(low_rank, lora_b.t())

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, low_rank, lora_a, lora_b = context.saved_tensors
        grad_output = grad_output.contiguous()
        grad_low_rank = (grad_output @ lora_b).mul_(context.scale)
        grad_inputs = _linear(grad_output, context.weight.t()).addmm_(grad_low_rank, lora_a)
        grad_lora_a = grad_low_rank.t() @ inputs
        grad_lora_b = (low_rank.t() @ grad_output).t()
        return grad_inputs, None, grad_lora_a, grad_lora_b, None


class _LoraLinear(lora.Linear):
    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        base = self.base_layer
        assert isinstance(base, _FrozenLinear)
        if not self.scaling["default"]:
            return base.forward(x)
        output: Tensor = _LoraProduct.apply(  # type: ignore[no-untyped-call]
            x.flatten(0, -2),
            base.weight,
            self.lora_A["default"].weight,
            self.lora_B["default"].weight,
            self.scaling["default"],
        )
        if base.bias is not None:
            output = output + base.bias
        return output.view(*x.shape[:-1], -1)


def speed_up_frozen_linears(model: nn.Module) -> None:
    """Give the frozen linear layers of a model under LoRA our quicker products. The weights stay where they are."""
    for module in model.modules():
        if type(module) is nn.Linear and not module.weight.requires_grad and _is_cpu_float32(module.weight):
            module.__class__ = _FrozenLinear
    for module in model.modules():
        if type(module) is lora.Linear and isinstance(module.base_layer, _FrozenLinear):
            module.__class__ = _LoraLinear
