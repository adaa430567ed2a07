"""Which environment variables a report names, and which of their values it may show."""

import os

_REPORTED_PREFIXES = ("APPLIANCE_", "CUDA_", "HF_", "NCCL_", "NVTE_", "PYTORCH_", "SGLANG_")

# A report shows the values of these, which hold a switch, a number, a device or a local path. They are listed by whole
# names, since a new variable with a known prefix could hold a secret.
HARMLESS = frozenset(
    {
        "APPLIANCE_HOME",
        "APPLIANCE_PYTHON",
        "APPLIANCE_RAY_PYTHON",
        "APPLIANCE_STACK_PYTHON",
        "APPLIANCE_WORKER_PYTHON",
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "CUDA_DEVICE_ORDER",
        "CUDA_HOME",
        "CUDA_LAUNCH_BLOCKING",
        "CUDA_PATH",
        "CUDA_VERSION",
        "CUDA_VISIBLE_DEVICES",
        "HF_HOME",
        "HF_HUB_CACHE",
        "HF_HUB_DISABLE_XET",
        "HF_HUB_OFFLINE",
        "LD_LIBRARY_PATH",
        "NCCL_CUMEM_ENABLE",
        "NCCL_DEBUG",
        "NCCL_IB_DISABLE",
        "NCCL_IB_HCA",
        "NCCL_NVLS_ENABLE",
        "NCCL_P2P_DISABLE",
        "NCCL_P2P_LEVEL",
        "NCCL_SHM_DISABLE",
        "NCCL_SOCKET_IFNAME",
        "NCCL_VERSION",
        "NVTE_FLASH_ATTN",
        "NVTE_FUSED_ATTN",
        "PYTORCH_ALLOC_CONF",
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_VERSION",
        "SGLANG_USE_CPU_ENGINE",
        "TMPDIR",
    }
)


def reported_variables() -> dict[str, str]:
    """The variables that are set and may bear on a run, with their values."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name in HARMLESS or name.startswith(_REPORTED_PREFIXES) or name.lower().endswith("_proxy")
    }
