import json
from types import SimpleNamespace

import pynvml
import pytest

from appliance.errors import UserError
from appliance.machine.detect import GIB, machine_from, this_machine
from appliance.machine.gpu_locks import lock_gpus

OLD = {"gpus": [{"name": "A", "memory_gib": 80, "capability": [9, 0]}] * 2, "cpus": 8, "memory_gib": 64, "disk_gib": 9}


@pytest.fixture
def four_gpus(monkeypatch):
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "575.57.08",
        "nvmlSystemGetCudaDriverVersion": lambda: 12090,
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda index: f"GPU-{index}abc",
        "nvmlDeviceGetName": lambda index: f"card {index}",
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(total=80 * GIB, used=index * GIB),
        "nvmlDeviceGetCudaComputeCapability": lambda _: (9, 0),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)


@pytest.fixture
def gpu_1_is_split(four_gpus, monkeypatch):
    """GPU 1 has MIG instances in slots 1 and 2. As in a container, the driver will not tell its own memory."""
    whole_memory = pynvml.nvmlDeviceGetMemoryInfo

    def instance(_gpu, slot):
        if slot not in (1, 2):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return f"MIG-{slot}"

    def memory(handle):
        if handle == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        sizes = {"MIG-1": 10 * GIB, "MIG-2": 40 * GIB}
        return SimpleNamespace(total=sizes[handle], used=0) if handle in sizes else whole_memory(handle)

    answers = {
        "nvmlDeviceGetMigMode": lambda gpu: [int(gpu == 1)] * 2,
        "nvmlDeviceGetMaxMigDeviceCount": lambda _: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": instance,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetUUID": lambda handle: f"{handle}abc" if isinstance(handle, str) else f"GPU-{handle}abc",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)


@pytest.mark.parametrize(
    ("setting", "wanted"),
    [
        ("MIG-2abc,MIG-1abc", [(1, 40)]),
        ("0,1", [(1, 10)]),
        ("0,2", [(0, 80), (2, 80)]),
        ("MIG-absent", []),
    ],
)
def test_a_mig_instance_is_the_only_gpu_and_has_its_own_memory(gpu_1_is_split, monkeypatch, setting, wanted):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [(gpu.index, gpu.memory_gib) for gpu in this_machine().gpus] == wanted


def test_two_instances_of_one_gpu_are_locked_apart(gpu_1_is_split, state, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1abc")
    with lock_gpus([1], "first"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-2abc")
        with lock_gpus([1], "second"), pytest.raises(UserError, match="held by second"), lock_gpus([1], "third"):
            pass


def test_gpus_keep_the_drivers_numbers_under_cuda_visible_devices(four_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-1a,3")
    machine = this_machine()
    assert [(gpu.index, gpu.name, gpu.used_gib) for gpu in machine.gpus] == [(3, "card 3", 3), (1, "card 1", 1)]
    assert (machine.driver, machine.cuda) == ("575.57.08", "12.9")


def test_a_machine_file_needs_no_indices_or_driver_but_may_not_repeat_an_index(tmp_path):
    (path := tmp_path / "machine.json").write_text(json.dumps(OLD))
    assert (list(machine_from(path).by_index), machine_from(path).driver) == ([0, 1], "")
    path.write_text(json.dumps(OLD | {"gpus": [gpu | {"index": 5} for gpu in OLD["gpus"]]}))
    with pytest.raises(UserError, match="same index"):
        machine_from(path)
