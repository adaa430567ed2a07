"""Ahead of the real module on the import path, this makes the machine seem to have idle H100s."""

import os
import sys
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def _count():
    """The warm start runs outside the stack, where nothing answers CUDA's calls. So it sees no GPU."""
    return 0 if "appliance.gym.demonstrations.warm_start" in sys.orig_argv else int(os.environ["SEEMING_GPUS"])


_ANSWERS = {
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlSystemGetDriverVersion": lambda: "580.65.06",
    "nvmlSystemGetCudaDriverVersion": lambda: 13000,
    "nvmlDeviceGetCount": _count,
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetUUID": lambda index: f"GPU-{index:08d}",
    "nvmlDeviceGetName": lambda _: "NVIDIA H100 80GB HBM3",
    "nvmlDeviceGetMemoryInfo": lambda *_: SimpleNamespace(total=80 << 30, used=0, free=80 << 30),
    "nvmlDeviceGetCudaComputeCapability": lambda _: (9, 0),
}


def __getattr__(name):
    if name in _ANSWERS:
        return _ANSWERS[name]
    if not name.startswith("nvml"):
        raise AttributeError(name)

    def unsupported(*_):
        raise NVMLError("Not Supported")

    return unsupported
