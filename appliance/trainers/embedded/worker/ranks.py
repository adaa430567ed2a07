"""Training on several GPUs with FSDP2. Each has a process, and all but the first do what the first tells them."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from appliance.trainers.embedded.worker.quantize import is_quantized

_T = TypeVar("_T")
_PASS_TIMEOUT = timedelta(hours=1)
_IDLE_TIMEOUT = timedelta(days=365)
"""The ranks wait for an order for as long as a run is paused. The supervisor has the deadline for any work."""


class _Root(nn.Module):
    """The model's outermost module under FSDP. Its embedding and head are whole for as long as a pass runs in it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run_pass: Callable[[], _T]) -> _T:
        return run_pass()


class Ranks:
    """The processes that train together, as one of them sees them. A lone one needs no process group."""

    def __init__(self, rank: int = 0, count: int = 1, device: str = "cpu", rendezvous: str = "") -> None:
        self.rank = rank
        self.count = count
        self._device_type = torch.device(device).type
        if count > 1:
            backend = "nccl" if self._device_type == "cuda" else "gloo"
            dist.init_process_group(backend, f"file://{rendezvous}", _PASS_TIMEOUT, world_size=count, rank=rank)
            self._orders = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)

    def broadcast(self, value: _T) -> _T:
        """Return the first rank's value."""
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, src=0, group=self._orders)
        return values[0]

    def gather(self, values: Sequence[_T]) -> list[_T]:
        """Return the values of all ranks, in their order."""
        if self.count == 1:
            return list(values)
        gathered: list[Any] = [None] * self.count
        dist.all_gather_object(gathered, list(values), group=self._orders)
        return [value for of_rank in gathered for value in of_rank]

    def one_at_a_time(self, work: Callable[[], _T]) -> _T:
        """Do `work` in this rank's turn, so that only one rank holds a whole model in host memory."""
        for _ in range(self.rank):
            self.gather([])
        result = work()
        for _ in range(self.rank, self.count):
            self.gather([])
        return result

    def share(self, items: Sequence[_T], size: Callable[[_T], int]) -> list[_T | None]:
        """Return this rank's part of `items`. Every rank must take part in each pass, so None fills the shorter parts.

        The items of one round have about the same size, since all wait for the slowest.
        """
        if self.count == 1:
            return list(items)
        largest_first: list[_T | None] = [*sorted(items, key=size, reverse=True)]
        largest_first += [None] * (-len(items) % self.count)
        return largest_first[self.rank :: self.count]

    def place(self, model: nn.Module, device: str) -> Callable[[Callable[[], Any]], Any]:
        """Move the model to `device`, and shard it. Returns the function through which each of its passes must run.

        Quantised weights are small, and every rank keeps them whole.
        """
        if self.count == 1:
            model.to(device)
            return lambda run_pass: run_pass()
        # The ranks get here one at a time, so a mesh that made a group of its own would wait for ever.
        mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), self._device_type)
        kept_whole = {weight for weight in model.parameters() if is_quantized(weight)}
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        root = _Root(model)
        for module in [*reversed(layers), root]:
            fully_shard(module, mesh=mesh, ignored_params=kept_whole, reshard_after_forward=True)
        return root


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every rank must ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(tensor: Tensor, weight: Tensor) -> Tensor:
    """This rank's part of a whole tensor, if it has the shape of a sharded weight. Otherwise the tensor itself."""
    if not isinstance(weight, DTensor) or tensor.shape != weight.shape:
        return tensor
    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
