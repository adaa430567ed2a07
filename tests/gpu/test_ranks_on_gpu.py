"""Two FSDP2 ranks against one process: over NCCL on a GPU, and over Gloo on the CPU."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from appliance.trainers.embedded.worker import checkpoints
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.ranks import Ranks
from tests.gpu import shapes
from tests.gpu.rank import STEP, flat_weights, resume_and_step
from tests.support.training import settings_for

pytestmark = pytest.mark.slow
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


def run_two_ranks(settings):
    """Returns the first rank's result. The ranks share a GPU if there is only one."""
    folder = Path(settings.folder)
    [first] = settings.devices
    devices = [first, "cuda:1" if first != "cpu" and torch.cuda.device_count() > 1 else first]
    (folder / "settings.pickle").write_bytes(pickle.dumps(replace(settings, devices=devices)))

    def start(rank):
        variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if devices[0] == devices[1]:
            # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            variables |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1"}
        command = [sys.executable, "-m", "tests.gpu.rank", folder, str(rank)]
        return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | variables)

    ranks = [start(0), start(1)]
    try:
        assert [each.wait(120) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
            each.wait()
    return torch.load(folder / "rank-0.pt")


@pytest.mark.parametrize(
    ("device", "family", "options"),
    [
        pytest.param("cpu", "qwen3_moe", {}, id="cpu-experts"),
        pytest.param("cuda:0", "qwen3_moe", {}, marks=needs_cuda, id="cuda-experts"),
        pytest.param("cuda:0", "qwen3", {"lora_rank": 0}, marks=needs_cuda, id="cuda-full"),
        pytest.param("cuda:0", "qwen3", {"quantize": "nf4"}, marks=needs_cuda, id="cuda-qlora"),
    ],
)
def test_two_ranks_take_the_step_of_one_process_and_save_it(device, family, options, tmp_path):
    if "quantize" in options:
        pytest.importorskip("bitsandbytes")
    model = shapes.save_random_model(family, shapes.toy_settings(family), device, tmp_path / "model")
    settings = settings_for(model, tmp_path, devices=[device], bfloat16=True, lr=1e-3, **options)
    alone = Learner(settings)
    alone.train(STEP)
    checkpoints.save(alone, settings, 1)
    wanted_metrics, wanted_update = resume_and_step(settings, Ranks())

    metrics, update = run_two_ranks(settings)
    assert metrics["grad_norm"] == pytest.approx(wanted_metrics["grad_norm"], rel=0.03)
    assert (update - wanted_update).norm() < 0.1 * wanted_update.norm()

    before = flat_weights(alone)
    assert checkpoints.restore(alone, settings) == 2
    torch.testing.assert_close(flat_weights(alone) - before, update)
