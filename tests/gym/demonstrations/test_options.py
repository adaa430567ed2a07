"""A fine-tune's options, its validation split and its GPUs."""

import json
from pathlib import Path

import pytest

from appliance.errors import UserError
from appliance.gym.demonstrations import devices
from appliance.gym.demonstrations.examples import ExampleReader
from appliance.gym.demonstrations.examples_file import ExamplesFile
from appliance.gym.demonstrations.options import make_method
from appliance.machine.detect import Gpu, Machine
from appliance.trainers.model.config import HubConfig
from appliance.trainers.model.shipped import SHIPPED_MODELS


def test_a_new_option_renames_only_the_folders_that_use_it():
    released = "Method(name='dpo', epochs=1.0, lr=5e-05, batch_size=8, lora_rank=16, seed=0, beta=0.1)"
    assert repr(make_method("dpo", {"rslora": False, "lr": None})) == released
    assert repr(make_method("dpo", {"quantize": "nf4"})) == released.replace(")", ", quantize='nf4')")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr": float("nan")}, "--lr cannot be nan"),
        ({"batch_size": 0}, "--batch-size cannot be 0"),
        ({"quantize": "int4"}, "'fp8' or 'nf4'"),
        ({"quantize": "nf4", "lora_rank": 0}, "frozen base"),
        ({"quantize": "nf4", "qat": "nf4"}, "exact weights"),
        ({"patience": 2}, "Add --validation"),
        ({"beta": 0.1}, "option of dpo"),
    ],
)
def test_a_wrong_option_is_refused(options, expected):
    with pytest.raises(UserError, match=expected):
        make_method("sft", options)


@pytest.mark.parametrize("has_ids", [True, False])
def test_no_task_is_both_trained_on_and_held_out(template, tmp_path, has_ids):
    def held_out_tasks(rows):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        examples = ExamplesFile(tmp_path / "out", ExampleReader(template, 512).read(tmp_path / "rows.jsonl", False))
        return sorted(rows[number]["number"] for number in examples.validation_rows(0.2))

    def make_row(task, attempt):
        columns = {"task": f"t{task}", "prompt": f"Try {attempt}."} if has_ids else {"prompt": f"Fix {task}."}
        return columns | {"completion": f"Answer {attempt}.", "number": task}

    rows = [make_row(task, attempt) for attempt in range(3) for task in range(10)]
    tasks = held_out_tasks(rows)
    assert (len(tasks), len(set(tasks))) == (6, 2) and held_out_tasks(rows[::-1]) == tasks
    with pytest.raises(UserError, match="only one"):
        held_out_tasks(rows[::10])


def layout_for(size, gib, count=1, longest=2048, wanted=0, **options):
    gpus = [Gpu(name="GPU", memory_gib=gib, capability="8.0", index=4 + index) for index in range(count)]
    machine = Machine(gpus=gpus, cpus=8, memory_gib=256, disk_gib=1000)
    config = HubConfig(Path(), SHIPPED_MODELS[f"Qwen/Qwen3-{size}B"])
    layout = devices.choose_layout(machine, config, make_method("sft", options), longest, wanted)
    return layout.train_gpus, layout.whole_segments


def test_a_model_gets_more_gpus_only_if_it_needs_them():
    assert layout_for(8, 40, 3)[0] == layout_for(32, 40, 3, quantize="nf4")[0] == (4,)
    assert layout_for(32, 40, 3)[0] == layout_for(4, 40, 3, lora_rank=0)[0] == (4, 5, 6)
    assert layout_for(4, 40, 3, wanted=2)[0] == (4, 5)
    with pytest.raises(UserError, match="has 3 that can train"):
        layout_for(4, 40, 3, wanted=4)
    with pytest.raises(UserError, match="8-bit Adam"):
        layout_for(4, 40, 3, wanted=2, optimizer="adamw_8bit")


def test_prefixes_are_shared_only_where_that_fits():
    assert layout_for(8, 79.6) == ((4,), False)
    assert layout_for(8, 23.6, quantize="nf4") == layout_for(4, 79.6, qat="int4") == ((4,), False)
    assert layout_for(4, 23.6, longest=32768, quantize="nf4") == ((4,), True)


def test_a_fine_tune_that_cannot_fit_is_refused_with_what_would():
    with pytest.raises(UserError, match=r"Fix: Give --quantize nf4\.$"):
        layout_for(14, 23.6)
    with pytest.raises(UserError, match=r"Fix: Give --lora-rank 16\.$"):
        layout_for(8, 40, lora_rank=0)
    with pytest.raises(UserError, match=r"Fix: Lower model.context to \d+, or give --quantize nf4"):
        layout_for(8, 23.6, longest=16384)
    with pytest.raises(UserError, match="Fix: Leave out --gpus"):
        layout_for(32, 40, 3, wanted=1)
