"""The environment variables of a command in the GPU stack. They hold no proxy, and no token but a Ray cluster's own."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_TUNING = re.compile(r"(CUDA|CUBLAS|CUDNN|NCCL|SGLANG|SGL|NVTE|PYTORCH|TORCH|TRITON|FLASHINFER|FLA|OMP|MKL|RAY)_\w+")
_OTHER_TUNING = ("TORCHDYNAMO_DISABLE", "TZ")
_SECRET = re.compile(r"(?i)(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?|PROXY)$")
_NAMES_A_PATH = re.compile(r"\w+_(HOME|PATH|DIR|ROOT)")
_HOST_PATHS = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "LIBRARY_PATH", "CPATH", "CC", "CXX", "CONDA_PREFIX")
# These would lead out of our private Ray, or off loopback.
_BLOCKED = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_TMPDIR", "NCCL_COMM_ID", "NCCL_NET", "NCCL_SOCKET_FAMILY")

_DEFAULTS = {
    "LANG": "C.UTF-8",
    # One box needs no network card. NVLink multicast fails on some boxes, and gains little on so few GPUs.
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}
_ON_LOOPBACK = {
    "SLIME_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_FIXED = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    # PyTorch asks for the user's name, and a container may have none for our id.
    "USER": "appliance",
}


def stack_variables(gpus: Sequence[int], import_path: Sequence[Path], caches: Path) -> dict[str, str]:
    """The variables of any command in the stack: our defaults, then the user's tuning, then what we insist on."""
    tuning = {name: value for name, value in _user_tuning().items() if not _NAMES_A_PATH.fullmatch(name)}
    for_this_command = {
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)),
        "PYTHONPATH": ":".join(map(str, import_path)),
        # Triton, FlashInfer, TileLang and the driver all keep their compiled kernels under these.
        "HOME": str(caches),
        "XDG_CACHE_HOME": str(caches / ".cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
    }
    return _DEFAULTS | tuning | _FIXED | _ON_LOOPBACK | for_this_command


def cluster_variables(variables: Mapping[str, str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """Adapt a command's variables to a Ray cluster. Returns the driver's, and the names that other nodes get too."""
    single_node_only = (*_ON_LOOPBACK, "NCCL_IB_DISABLE")
    driver = {name: value for name, value in variables.items() if name not in single_node_only}
    for name, value in os.environ.items():
        if name.startswith(("NCCL_", "GLOO_")) and not _SECRET.search(name):
            driver[name] = value
    # Each node has its own GPUs, programs and access to Ray.
    per_node = ("CUDA_VISIBLE_DEVICES", *host_variables())
    shared_names = tuple(name for name in driver if name not in per_node and not name.startswith("RAY_"))

    ray_access = {name: value for name, value in os.environ.items() if name.startswith(("RAY_AUTH_", "RAY_TMPDIR"))}
    token_file = os.path.expanduser("~/.ray/auth_token")
    if os.path.exists(token_file):
        ray_access.setdefault("RAY_AUTH_TOKEN_PATH", token_file)
    return driver | ray_access, shared_names


def host_variables() -> dict[str, str]:
    """The variables that say where this machine keeps programs and libraries. They mean nothing in an image."""
    paths = {name: value for name, value in _user_tuning().items() if _NAMES_A_PATH.fullmatch(name)}
    # The stack gets a HOME of its own, and `pip install --user` wrote to the user's.
    paths["PYTHONUSERBASE"] = os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
    return paths | {name: os.environ[name] for name in _HOST_PATHS if name in os.environ}


def _user_tuning() -> dict[str, str]:
    """The user's settings for CUDA, NCCL, SGLang and the like, without secrets."""
    return {
        name: value
        for name, value in os.environ.items()
        if (_TUNING.fullmatch(name) or name in _OTHER_TUNING) and not _SECRET.search(name) and name not in _BLOCKED
    }
