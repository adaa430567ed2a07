"""GPUs, cores, memory and disk."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import orjson
import psutil
import pynvml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from appliance.errors import UserError
from appliance.files import read_text
from appliance.home import home
from appliance.text import one_line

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
    return Machine(gpus=_gpus(), cpus=cpus, memory_gib=round(memory / GIB, 1), disk_gib=round(disk / GIB, 1))


def machine_from(path: Path) -> Machine:
    """Reads the output of `doctor --json`, or just its `machine`."""
    try:
        found = orjson.loads(read_text(path, "machine file", limit_mib=1))
        return Machine.model_validate(found.get("machine", found) if isinstance(found, dict) else found)
    except orjson.JSONDecodeError as error:
        cause = f"not valid JSON ({error})"
    except ValidationError as error:
        cause = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
    raise UserError(f"{path}: {one_line(cause, 600)}.", "`appliance doctor --json` prints the right form.")


def _gpus() -> list[Gpu]:
    """Those that CUDA would show, in its order when it counts by PCI bus."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return []
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        order = visible(os.environ.get("CUDA_VISIBLE_DEVICES"), [pynvml.nvmlDeviceGetUUID(each) for each in handles])
        return [
            Gpu(
                name=pynvml.nvmlDeviceGetName(handles[index]),
                memory_gib=round(pynvml.nvmlDeviceGetMemoryInfo(handles[index]).total / GIB, 1),
                capability=".".join(map(str, pynvml.nvmlDeviceGetCudaComputeCapability(handles[index]))),
            )
            for index in order
        ]
    except pynvml.NVMLError as error:
        raise UserError(
            f"The NVIDIA driver does not describe its GPUs: {error}.",
            "Check `nvidia-smi`. To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing.",
        ) from error
    finally:
        pynvml.nvmlShutdown()


def visible(setting: str | None, uuids: list[str]) -> list[int]:
    """CUDA reads CUDA_VISIBLE_DEVICES up to its first entry that names no GPU."""
    if setting is None:
        return list(range(len(uuids)))
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        named = [index for index, uuid in enumerate(uuids) if entry == str(index) or (entry and uuid.startswith(entry))]
        if len(named) != 1:
            break
        chosen += named
    return chosen
