"""GPUs, cores, memory and disk."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

import orjson
import psutil
import pynvml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from appliance.errors import UserError
from appliance.machine.headroom import idle_cores, memory_pools
from appliance.utils.files import read_text
from appliance.utils.paths import home
from appliance.utils.text import one_line

GIB = 1 << 30


def _dotted(value: object) -> object:
    return ".".join(map(str, value)) if isinstance(value, list) else str(value)


class _Facts(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Gpu(_Facts):
    name: str
    memory_gib: float = Field(gt=0)
    capability: Annotated[str, BeforeValidator(_dotted)]
    index: int | None = Field(default=None, ge=0)
    """As nvidia-smi numbers it. Without one, its place in the list."""
    used_gib: float = Field(default=0, ge=0)


class Machine(_Facts):
    gpus: list[Gpu]
    cpus: int = Field(ge=1)
    memory_gib: float = Field(gt=0)
    disk_gib: float = Field(ge=0)
    """Free space where the appliance keeps its state."""
    driver: str = ""
    cuda: str = ""
    """The newest CUDA version that the driver runs."""
    busy_cpus: int = Field(default=0, ge=0, exclude=True)
    used_memory_gib: float = Field(default=0, ge=0, exclude=True)
    """What other programs take at the moment. A machine's file leaves both out."""

    @model_validator(mode="after")
    def _each_gpu_once(self) -> Self:
        if len(self.by_index) < len(self.gpus):
            raise ValueError("two GPUs have the same index")
        return self

    @property
    def by_index(self) -> dict[int, Gpu]:
        return {place if gpu.index is None else gpu.index: gpu for place, gpu in enumerate(self.gpus)}

    @property
    def free_cpus(self) -> int:
        """The kernel shares even busy cores out."""
        return max(self.cpus - self.busy_cpus, math.ceil(self.cpus / 4))

    @property
    def free_memory_gib(self) -> float:
        return self.memory_gib - self.used_memory_gib

    def idle(self) -> Self:
        return self.model_copy(update={"busy_cpus": 0, "used_memory_gib": 0})


def this_machine() -> Machine:
    existing = next(path for path in (home(), *home().parents) if os.path.exists(path))
    cpus, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
    # A container sees the whole host, and is held to its control group's share.
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpus = min(cpus, math.ceil(int(quota) / int(period)))
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    disk = shutil.disk_usage(existing).free
    gpus, driver, cuda = _nvidia()
    return Machine(
        gpus=gpus,
        cpus=cpus,
        memory_gib=_gib(memory),
        disk_gib=_gib(disk),
        driver=driver,
        cuda=cuda,
        busy_cpus=max(0, round(cpus - idle_cores())),
        used_memory_gib=_gib(max(0, memory - min(free for free, _ in memory_pools()))),
    )


def machine_from(path: Path) -> Machine:
    """Reads the output of `doctor --json`, or just its `machine`."""
    try:
        found = orjson.loads(read_text(path, "machine file", limit_mib=1))
        return Machine.model_validate(found.get("machine", found) if isinstance(found, dict) else found).idle()
    except orjson.JSONDecodeError as error:
        cause = f"not valid JSON ({error})"
    except ValidationError as error:
        cause = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
    raise UserError(f"{path}: {one_line(cause, 600)}.", "`appliance doctor --json` prints the right form.")


def _gib(size: int) -> float:
    return round(size / GIB, 1)


def _nvidia() -> tuple[list[Gpu], str, str]:
    """The GPUs that CUDA would show, in its order when it counts by PCI bus; the driver's version, and its CUDA's."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return [], "", ""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return [], "", ""
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        order = visible(os.environ.get("CUDA_VISIBLE_DEVICES"), [pynvml.nvmlDeviceGetUUID(each) for each in handles])
        major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        gpus = [_gpu(index, handles[index]) for index in order]
        return gpus, pynvml.nvmlSystemGetDriverVersion(), f"{major}.{minor}"
    except pynvml.NVMLError as error:
        raise UserError(
            f"The NVIDIA driver does not describe its GPUs: {error}.",
            "Check `nvidia-smi`. To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing.",
        ) from error
    finally:
        pynvml.nvmlShutdown()


def _gpu(index: int, handle: object) -> Gpu:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return Gpu(
        name=pynvml.nvmlDeviceGetName(handle),
        memory_gib=_gib(memory.total),
        capability=".".join(map(str, pynvml.nvmlDeviceGetCudaComputeCapability(handle))),
        index=index,
        used_gib=_gib(memory.used),
    )


def visible(setting: str | None, uuids: list[str]) -> list[int]:
    """CUDA reads CUDA_VISIBLE_DEVICES up to its first entry that names no further GPU."""
    if setting is None:
        return list(range(len(uuids)))
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        named = [index for index, uuid in enumerate(uuids) if entry == str(index) or (entry and uuid.startswith(entry))]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return chosen


def has_bfloat16(gpu: Gpu) -> bool:
    """Whether the GPU has compute capability 8.0 or later."""
    major = gpu.capability.partition(".")[0]
    return major.isdecimal() and int(major) >= 8
