"""Chooses the Python that runs the embedded trainer, and installs PyTorch for it if need be."""

import os
import re
import sys
from importlib import metadata
from pathlib import Path

from appliance.install.environment import PythonEnvironment
from appliance.install.extras import ensure_python, installed_here, own_environment
from appliance.trainers.embedded.worker.cpu.variables import CPU_VARIABLES
from appliance.utils.progress import Progress


def trainer_ready(cuda: bool) -> bool:
    """Whether `trainer_python` would return without installing anything."""
    return _this_python_fits(cuda) or _own_environment(cuda).ready


def planned_python(cuda: bool) -> Path:
    """The path that `trainer_python` would return, without installing anything."""
    return Path(sys.executable) if _this_python_fits(cuda) else _own_environment(cuda).python


def trainer_python(cuda: bool, progress: Progress) -> Path:
    """Return a Python with the trainer's packages and this very `appliance`, and install them if need be.

    An exception from `progress` cancels the installation.
    """
    return Path(sys.executable) if _this_python_fits(cuda) else ensure_python(_own_environment(cuda), progress)


def finetune_python(cuda: bool, progress: Progress) -> Path:
    """Return a Python like that of `trainer_python`, which also has TRL."""
    if _this_python_fits(cuda) and installed_here("finetune"):
        return Path(sys.executable)
    device = "cuda" if cuda else "cpu"
    return ensure_python(own_environment(f"finetune-{device}", ("base", "trainer", "finetune", device)), progress)


def _own_environment(cuda: bool) -> PythonEnvironment:
    device = "cuda" if cuda else "cpu"
    return own_environment(f"trainer-{device}", ("base", "trainer", device))


def _this_python_fits(cuda: bool) -> bool:
    return installed_here("embedded") and (not cuda or _torch_has_cuda())


def _torch_has_cuda() -> bool:
    # The version alone does not tell: PyPI's CUDA build has no suffix.
    try:
        build = metadata.distribution("torch").locate_file("torch/version.py").read_text()
    except OSError:
        return False
    return re.search(r"""^cuda\b[^=\n]*= *['"]\d""", build, re.MULTILINE) is not None


def worker_variables(cpus: int, cuda: bool = False) -> dict[str, str]:
    """The environment of a process that trains on `cpus` cores. The user's own variables win over our defaults."""
    defaults = {
        # Idle OpenMP threads would otherwise spin on the cores that sandboxes need.
        "GOMP_SPINCOUNT": "30000",
        "TOKENIZERS_PARALLELISM": "false",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    if cpus < len(os.sched_getaffinity(0)):
        defaults["OMP_NUM_THREADS"] = str(cpus)
    if not cuda:
        defaults |= CPU_VARIABLES
    return defaults | dict(os.environ) | {"HF_HUB_OFFLINE": "1"}
