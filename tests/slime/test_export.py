"""Slime's real converter and exporter, through the production commands."""

import json
import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from appliance.recipe.loading import load_recipe
from appliance.trainers.export import export_checkpoint
from appliance.trainers.slime import convert as converting
from appliance.trainers.slime.export import export_flags
from appliance.trainers.slime.plan.model_flags import read_model
from tests.support.commands import ROOT
from tests.support.models import ARCHITECTURES
from tests.trainers.export.runs import rewrite, run_of, save_qwen3_5, slime_checkpoint, weights
from tests.trainers.slime.plan.published import CONFIGS, SLIME_RECIPES, config_folder


def quiet(*_):
    pass


def in_stack(stack, function, **options):
    arguments = [str(ROOT / "tests/slime/weight_tools.py"), function, json.dumps(options, default=str)]
    return stack.run(function, arguments, seconds=900, progress=quiet)


def trained(original, folder):
    """Every tensor differs."""
    rewrite(shutil.copytree(original, folder), lambda old: {name: each + 1 for name, each in old.items()})
    return folder


def exported(original, iteration_folder, out):
    folder = run_of(original, "train.trainer=slime", "slime.stack=present", name=f"{out.parent.name}-{out.name}"[-99:])
    shutil.copytree(iteration_folder, slime_checkpoint(folder, 3, iteration=2) / "iter_0000002")
    export_checkpoint(folder, None, out, quiet)
    return weights(out)


def save_model(folder, architecture, tokenizer_from):
    """Megatron pads a vocabulary of this size."""
    config = AutoConfig.for_model(architecture, vocab_size=49_200, **ARCHITECTURES[architecture])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_from / name, folder / name)
    return folder


def test_what_megatron_saves_is_exported_exactly(cpu_stack, box, real_model, tmp_path):
    original = save_model(tmp_path / "original", "qwen2", real_model)
    model = trained(original, tmp_path / "trained")
    real = converting.convert_weights(model, read_model(model).flags, cpu_stack, [0, 1], quiet) / "release"
    torch.testing.assert_close(exported(original, real, tmp_path / "out"), weights(model), atol=0, rtol=0)
    in_stack(cpu_stack, "rewrite", model=model, real=real, copy=tmp_path / "copy")
    torch.testing.assert_close(exported(original, tmp_path / "copy", tmp_path / "ours"), weights(model), atol=0, rtol=0)


def test_tied_embeddings_survive_a_conversion_on_two_gpus(cpu_stack, box, real_model, tmp_path, monkeypatch):
    monkeypatch.setattr(converting, "_USABLE_MEMORY", 0)
    original = save_model(tmp_path / "original", "llama", real_model)
    rewrite(original, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    model = trained(original, tmp_path / "trained")
    # Slime numbers a later stage's layers rightly only in Megatron's wrapper for 16 bits, and the tests' stack turns
    # bfloat16 into float32.
    real = converting.convert_weights(model, [*read_model(model).flags, "--fp16"], cpu_stack, [0, 1], quiet) / "release"
    assert list(real.glob("__1_*.distcp"))
    wanted = {name: each.half() for name, each in weights(model).items()}
    torch.testing.assert_close(exported(original, real, tmp_path / "out"), wanted, atol=0, rtol=0)


def test_qwen3_5_gets_its_vision_tower_back_and_its_experts_fused(cpu_stack, box, tmp_path):
    originals = [save_qwen3_5(tmp_path / name, experts=name == "sparse") for name in ("dense", "sparse")]
    models = [trained(each, each.with_suffix(".trained")) for each in originals]
    cases = [converting.conversion_flags(each, read_model(each).flags, each.with_suffix(".saved")) for each in models]
    in_stack(cpu_stack, "write_qwen3_5", tools=cpu_stack.slime / "tools", cases=cases)
    for original, model in zip(originals, models, strict=True):
        untrained = {name: each for name, each in weights(original).items() if name.startswith(("model.visual", "mtp"))}
        found = exported(original, model.with_suffix(".saved"), model.with_suffix(".out"))
        torch.testing.assert_close(found, weights(model) | untrained, atol=0, rtol=0)
    assert any(name.endswith("experts.gate_up_proj") for name in found)


def test_the_tools_parse_the_commands_for_every_model(cpu_stack, tmp_path):
    names = sorted({*CONFIGS, *(load_recipe(each).model.name.rpartition("/")[2] for each in SLIME_RECIPES)})
    models = [config_folder(tmp_path, name) for name in names]
    conversions = [converting.conversion_flags(each, read_model(each).flags, each / "to") for each in models]
    exports = [export_flags(each, each / "from", each / "out") for each in models]
    lines = in_stack(cpu_stack, "parse", tools=cpu_stack.slime / "tools", conversions=conversions, exports=exports)
    assert {f"Parsed {each / end}" for each in models for end in ("to", "from")} <= set(lines)
