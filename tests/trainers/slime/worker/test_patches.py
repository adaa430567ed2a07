"""What can be checked of the patches without Slime. tests/slime runs them against the real one."""

import subprocess
import sys

import pytest
import torch

from appliance.trainers.slime.stack.worker_code import WorkerCode
from appliance.trainers.slime.worker.patches import with_loss_denominator


def test_the_copy_of_the_worker_loads_with_the_standard_library_alone(state):
    code = WorkerCode()
    code.ensure()
    modules = ["__main__", "patches", "parser", "tools", "checkpoints", "metrics", "probe", "relay", "selfcheck"]
    imports = ", ".join(f"appliance.trainers.slime.worker.{module}" for module in modules)
    subprocess.run([sys.executable, "-S", "-E", "-B", "-c", f"import {imports}"], cwd=code.folder, check=True)


@pytest.mark.parametrize(("sum_tokens", "mask_sums"), [(False, [3, 0]), (True, [1, 1])])
def test_the_loss_is_divided_by_our_denominator_and_not_by_the_padded_size(sum_tokens, mask_sums):
    shard = {"global_batch_sizes": [8, 8], "rollout_mask_sums": torch.tensor([3.0, 0.0]), "tokens": [[1], [2]]}
    patched = with_loss_denominator(shard, updates=2, denominator=11, sum_tokens=sum_tokens)
    assert patched["global_batch_sizes"] == [5.5, 5.5]
    assert patched["rollout_mask_sums"].tolist() == mask_sums
    assert patched["tokens"] == shard["tokens"]
