from dataclasses import replace
from types import SimpleNamespace

import pytest

from appliance.doctor import checks, verdicts
from appliance.errors import InfraError
from appliance.machine.detect import Gpu, Machine
from appliance.store.views import StepView


def step(number, gap=1e-6, norm=0.5):
    return StepView(number, number, 0.5, 8, 2, 1, [], {"logprob_gap": gap, "grad_norm": norm}, 0, 0, 0)


@pytest.mark.parametrize(
    ("judge", "message"),
    [
        (
            lambda: verdicts.check_training([step(1), replace(step(2), mixed_groups=0, metrics={})]),
            "Step 2 did not train",
        ),
        (lambda: verdicts.check_training([step(1, norm=0)]), "gradient of step 1 is zero"),
        (lambda: verdicts.check_weight_sync(step(2), [SimpleNamespace(version=0)]), r"weights of steps \[0\]"),
        (lambda: verdicts.check_logprobs([step(1, gap=0.02), step(2)], "float32"), "not compute the same"),
        (
            lambda: verdicts.check_logprobs([step(1, gap=0.02), step(2, gap=3)], "bfloat16"),
            "did not get the trained weights",
        ),
        (lambda: verdicts.check_logprobs([step(1, gap=float("nan"))], "bfloat16"), "nan at step 1"),
        (lambda: verdicts.check_resume([step(1)], [replace(step(1), id=2), step(2)], "bfloat16"), "did not go on"),
        (lambda: verdicts.check_resume([step(1)], [step(1), step(2, gap=3)], "bfloat16"), "3 at step 2"),
    ],
)
def test_a_fault_fails_its_stage(judge, message):
    with pytest.raises(InfraError, match=message):
        judge()


def test_busy_and_mixed_gpus_and_the_stack_provider_are_reported(state, monkeypatch):
    monkeypatch.setenv("APPLIANCE_STACK_PYTHON", "/opt/stack/python")
    monkeypatch.setattr(checks, "find_bubblewrap", lambda: None)
    gpus = [
        Gpu(name="H100", memory_gib=80, capability="9.0", used_gib=30),
        Gpu(name="A100", memory_gib=40, capability="8.0"),
    ]
    output = "\n".join(map(str, checks.quick_checks(Machine(gpus=gpus, cpus=8, memory_gib=64, disk_gib=500))))
    assert "GPU 0 is busy" in output and "mixed" in output and "/opt/stack/python" in output
