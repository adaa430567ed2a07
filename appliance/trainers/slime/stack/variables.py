"""The environment of a command in the GPU stack. It holds no proxy, and no token but a Ray cluster's own."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_TUNING = re.compile(r"(CUDA|CUBLAS|CUDNN|NCCL|SGLANG|SGL|NVTE|PYTORCH|TORCH|TRITON|FLASHINFER|FLA|OMP|MKL|RAY)_\w+")
_TUNING_TOO = ("TORCHDYNAMO_DISABLE", "TZ")
_SECRET = re.compile(r"(?i)(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?|PROXY)$")
_PLACE = re.compile(r"\w+_(HOME|PATH|DIR|ROOT)")
_HOST = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "LIBRARY_PATH", "CPATH", "CC", "CXX", "CONDA_PREFIX")
# These would lead out of our private Ray, or off loopback.
_ELSEWHERE = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_TMPDIR", "NCCL_COMM_ID", "NCCL_NET", "NCCL_SOCKET_FAMILY")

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


def stack_variables(gpus: Sequence[int], imports: Sequence[Path], caches: Path) -> dict[str, str]:
    tuning = {name: value for name, value in _users().items() if not _PLACE.fullmatch(name)}
    places = {
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)),
        "PYTHONPATH": ":".join(map(str, imports)),
        # Triton, FlashInfer, TileLang and the driver all keep their compiled kernels under these.
        "HOME": str(caches),
        "XDG_CACHE_HOME": str(caches / ".cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
    }
    return _DEFAULTS | tuning | _FIXED | _ON_LOOPBACK | places


def across_nodes(variables: Mapping[str, str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """The driver's environment in a Ray cluster, and the names in it that the other nodes are to get."""
    dropped = (*_ON_LOOPBACK, "NCCL_IB_DISABLE")
    own = {
        name: value for name, value in os.environ.items() if re.match("NCCL_|GLOO_", name) and not _SECRET.search(name)
    }
    kept = {name: value for name, value in variables.items() if name not in dropped} | own
    # Each node has its own GPUs, programs and way into Ray.
    local = ("CUDA_VISIBLE_DEVICES", *host_variables())
    shared = tuple(name for name in kept if name not in local and not name.startswith("RAY_"))
    entry = {name: value for name, value in os.environ.items() if name.startswith(("RAY_AUTH_", "RAY_TMPDIR"))}
    if os.path.exists(token := os.path.expanduser("~/.ray/auth_token")):
        entry.setdefault("RAY_AUTH_TOKEN_PATH", token)
    return kept | entry, shared


def host_variables() -> dict[str, str]:
    """Where this machine keeps programs and libraries. They mean nothing in an image."""
    places = {name: value for name, value in _users().items() if _PLACE.fullmatch(name)}
    # HOME is ours, and `pip install --user` went to theirs.
    places["PYTHONUSERBASE"] = os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
    return places | {name: os.environ[name] for name in _HOST if name in os.environ}


def _users() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if (_TUNING.fullmatch(name) or name in _TUNING_TOO) and not _SECRET.search(name) and name not in _ELSEWHERE
    }
