"""Fine-tuning a real, tiny model with each option. All but the test of two ranks run in this process."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from random import Random
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup
from transformers import AutoModelForCausalLM, TorchAoConfig, Trainer, TrainingArguments

from appliance.errors import UserError
from appliance.trainers.embedded.worker.lora import linear_layers
from appliance.trainers.embedded.worker.quantize import mark_export, quantize_layers
from appliance.trainers.embedded.worker.ranks import Ranks
from appliance.trainers.finetune.__main__ import main
from appliance.trainers.finetune.first_format import restore_first_format
from appliance.trainers.finetune.job import FinetuneJob, History, Method, raise_refusal
from appliance.trainers.finetune.training import train
from appliance.trainers.finetune.tuner import Tuner
from tests.support.commands import ROOT
from tests.support.models import save_tiny_model
from tests.support.training import DEVICE, plain_logprobs

load = AutoModelForCausalLM.from_pretrained


def example(seed):
    """A shared prompt, and a random reply with an untrained token in its middle."""
    reply = Random(seed).choices(range(10, 128), k=4 + seed % 4)
    return {"tokens": [5, 6, 7, *reply], "mask": [0, 0, 0, 1, 0] + [1] * (len(reply) - 2)}


CHATS = [[example(seed)] for seed in range(5)]
PAIRS = [[example(seed), example(seed + 11)] for seed in range(5)]


@pytest.fixture(scope="module")
def model(real_model, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "llama", real_model, vocab_size=128)


def make_job(model, folder, name="sft", rows=None, held_out=(), bfloat16=False, **options):
    """Unless `rows` are given, the training rows are held out too, so that the validation loss is theirs."""
    if rows is None:
        rows = 2 * (PAIRS if name == "dpo" else CHATS)
        held_out = range(5, 10)
    for part in ("work", "out"):
        (folder / part).mkdir(parents=True)
    (folder / "rows").write_text("".join(json.dumps({"examples": row}) + "\n" for row in rows))
    defaults = {"epochs": 3, "lr": 0.01, "batch_size": 5, "lora_rank": 4, "seed": 0, "beta": 0.3 * (name == "dpo")}
    return FinetuneJob(
        method=Method(name, **defaults | options),
        model=str(model),
        examples=str(folder / "rows"),
        validation_rows=list(held_out),
        longest=16,
        work=str(folder / "work"),
        out=str(folder / "out"),
        devices=[DEVICE],
        bfloat16=bfloat16,
    )


def run(job):
    train(job, Ranks())
    return History.read(Path(job.work))


def best_loss(history):
    return min(validation.loss for validation in history.validations[1:])


def trained_logprobs(model, example):
    return plain_logprobs(model, example["tokens"])[torch.tensor(example["mask"][1:]).bool()]


def sft_loss(model, rows=CHATS):
    return -torch.cat([trained_logprobs(model, example) for (example,) in rows]).mean()


def dpo_loss(model, reference):
    def gain(example):
        return trained_logprobs(model, example).sum() - trained_logprobs(reference, example).sum().detach()

    margins = torch.stack([gain(chosen) - gain(rejected) for chosen, rejected in PAIRS])
    return -torch.nn.functional.logsigmoid(0.3 * margins).mean()


def quantized(folder, method):
    """The model as a run with `train.quantize` holds it."""
    model = load(folder)
    quantize_layers(model, list(linear_layers(model)), method, DEVICE)
    return model.to(DEVICE)


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_full_weights_follow_plain_pytorch(model, tmp_path, name):
    history = run(make_job(model, tmp_path, name, lora_rank=0, lr=1e-3))

    plain = load(model)
    reference = load(model)
    optimizer = torch.optim.AdamW(plain.parameters(), weight_decay=0)
    losses = []
    for lr in (1e-3, 1e-3, 5e-4):
        loss = dpo_loss(plain, reference) if name == "dpo" else sft_loss(plain)
        losses.append(loss.item())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    assert history.losses == pytest.approx(losses, abs=1e-4)
    assert sft_loss(load(tmp_path / "out")).item() == pytest.approx(sft_loss(plain).item(), abs=1e-4)


def test_an_adapter_is_merged_with_the_scale_that_it_was_trained_with(model, tmp_path):
    losses = []
    for rslora in (False, True):
        job = make_job(model, tmp_path / str(rslora), rslora=rslora)
        losses.append(best_loss(run(job)))
        assert sft_loss(load(job.out)).item() == pytest.approx(losses[-1], abs=1e-4)
    assert losses[1] < losses[0] - 0.1


@pytest.mark.parametrize("name", ["sft", "dpo"])
@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8"},
        {"quantize": "fp8"},
        {"quantize": "nf4", "bfloat16": True},
        {"optimizer": "adamw_8bit", "lora_rank": 0, "lr": 1e-3},
        {"qat": "int8", "bfloat16": True},
    ],
    ids=str,
)
def test_each_precision_learns_and_its_result_loads(model, tmp_path, name, options):
    job = make_job(model, tmp_path, name, **options)
    history = run(job)
    assert history.losses[-1] < history.losses[0] - 0.2
    if name == "dpo":
        assert history.losses[0] == pytest.approx(0.6931, abs=1e-4)
        assert dpo_loss(load(job.out), load(model)) < 0.5
    else:
        assert sft_loss(load(job.out)) < sft_loss(load(model)) - 0.2


def test_a_bfloat16_base_has_float32_only_in_its_adapter(model, tmp_path):
    tuner = Tuner(make_job(model, tmp_path, bfloat16=True), Ranks())
    kinds = {(weight.requires_grad, weight.dtype) for weight in tuner.model.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}


def test_a_small_update_over_a_quantised_base_survives_being_quantised_again(model, tmp_path):
    """That is what a run with `train.quantize` does to its warm model."""
    job = make_job(model, tmp_path, quantize="nf4", lr=1e-3)
    history = run(job)
    before = history.validations[0].loss
    assert sft_loss(quantized(model, "nf4")).item() == pytest.approx(before, abs=1e-4)
    assert before - sft_loss(quantized(job.out, "nf4")).item() > 0.7 * (before - best_loss(history)) > 0.05


@pytest.mark.parametrize(("method", "lora_rank"), [("int8", 4), ("fp8", 4), ("nf4", 4), ("int4", 4), ("int4", 0)])
def test_quantising_the_result_of_qat_gives_the_model_that_was_trained(model, tmp_path, method, lora_rank):
    job = make_job(model, tmp_path, qat=method, lora_rank=lora_rank)
    history = run(job)
    assert best_loss(history) < history.losses[0] - 0.2

    configs = {
        "int8": Int8WeightOnlyConfig(set_inductor_config=False),
        "fp8": Float8WeightOnlyConfig(set_inductor_config=False),
        "int4": IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
    }
    if method == "nf4":
        result = quantized(job.out, method)
    else:
        result = load(job.out, quantization_config=TorchAoConfig(configs[method]), device_map=DEVICE, use_kernels=False)
    assert sft_loss(result).item() == pytest.approx(best_loss(history), abs=1e-5)
    assert sft_loss(load(job.out)).item() != pytest.approx(best_loss(history), abs=1e-4)


def test_an_export_is_refused_its_own_quantisation_again_until_it_is_trained_for_that(model, tmp_path):
    marked = shutil.copytree(model, tmp_path / "marked")
    mark_export(marked, "nf4")
    make_job(marked, tmp_path / "again", quantize="nf4").write(job_file := tmp_path / "job.json")
    with pytest.raises(SystemExit), patch("sys.argv", ["", str(job_file)]):
        main()
    with pytest.raises(UserError, match="again would undo") as refusal:
        raise_refusal(job_file)
    assert refusal.value.fix.startswith("Resume")
    run(job := make_job(marked, tmp_path / "qat", qat="nf4", epochs=1))
    assert Tuner(make_job(job.out, tmp_path / "after", quantize="nf4"), Ranks()).trainable


def test_it_stops_when_validation_stalls_and_writes_the_best_weights(model, tmp_path):
    """The held-out reply begins as a trained one does, so its loss first falls and then rises."""
    held_out = [[example(0) | {"tokens": [*example(0)["tokens"][:-1], 9]}]]
    job = make_job(model, tmp_path, rows=CHATS + held_out, held_out=[5], epochs=60, patience=2)
    history = run(job)
    assert 1 < history.kept_step == history.step - 2 < 50
    assert sft_loss(load(job.out), held_out).item() == pytest.approx(best_loss(history), abs=1e-4)

    # As after a stop while the result was written.
    (tmp_path / "again").mkdir()
    assert run(replace(job, out=str(tmp_path / "again"))) == history
    assert (tmp_path / "again/model.safetensors").read_bytes() == (tmp_path / "out/model.safetensors").read_bytes()


def stop_after(steps, job, monkeypatch):
    rates = []
    step = Tuner.step

    def step_or_stop(tuner, rows, lr):
        if len(rates) == steps:
            raise KeyboardInterrupt
        rates.append(lr)
        return step(tuner, rows, lr)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Tuner, "step", step_or_stop)
        run(job)


@pytest.mark.parametrize(
    ("name", "options"),
    [("sft", {"quantize": "nf4", "rslora": True}), ("dpo", {"lora_rank": 0, "qat": "int8", "lr": 1e-4})],
)
def test_two_ranks_resume_one_process_and_end_as_it_does(model, tmp_path, monkeypatch, name, options):
    """A batch has three rows or two, so one rank sometimes makes passes only to keep in step."""
    options = {"batch_size": 3, "epochs": 2, "lr": 1e-3} | options
    alone = replace(make_job(model, tmp_path / "alone", name, **options), devices=["cpu"])
    wanted = run(alone)

    job = replace(make_job(model, tmp_path / "ranks", name, **options), devices=["cpu"])
    stop_after(1, job, monkeypatch)
    replace(job, devices=["cpu", "cpu"]).write(tmp_path / "job.json")
    command = [sys.executable, "-m", "appliance.trainers.finetune", tmp_path / "job.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr

    assert "Step 1/4" not in done.stdout and done.stdout.count("Step 2/4: loss") == 1
    history = History.read(Path(job.work))
    assert history.losses == pytest.approx(wanted.losses, abs=1e-5)
    assert best_loss(history) == pytest.approx(best_loss(wanted), abs=1e-5)
    results = [load_file(Path(each.out, "model.safetensors")) for each in (job, alone)]
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def test_full_weights_resume_from_a_checkpoint_of_the_first_release(model, tmp_path):
    job = make_job(model, tmp_path, lora_rank=0)
    arguments = TrainingArguments(job.work, max_steps=1, logging_steps=1, use_cpu=True, disable_tqdm=True)
    tokens = example(0)["tokens"]
    trainer = Trainer(load(model), arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}])
    trainer.train()
    Path(job.work, "checkpoint-1/whole").touch()

    tuner = Tuner(job, Ranks())
    assert restore_first_format(tuner, Path(job.work)).losses == [trainer.state.log_history[0]["loss"]]
    for name, weight in trainer.model.named_parameters():
        restored = tuner.trainable[name]
        assert restored.cpu().equal(weight)
        assert tuner.optimizer.state[restored]["exp_avg"].cpu().equal(trainer.optimizer.state[weight]["exp_avg"])
