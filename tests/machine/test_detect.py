import json
from types import SimpleNamespace

import pynvml
import pytest

from appliance.errors import UserError
from appliance.machine.detect import GIB, machine_from, this_machine

OLD = {"gpus": [{"name": "A", "memory_gib": 80, "capability": [9, 0]}] * 2, "cpus": 8, "memory_gib": 64, "disk_gib": 9}


def test_gpus_keep_the_drivers_numbers_under_cuda_visible_devices(monkeypatch):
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
