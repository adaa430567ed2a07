"""Tiny models as they are published, and runs that hold a checkpoint."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from appliance.recipe.loading import dump_recipe, load_recipe
from appliance.store.folder import run_folder
from appliance.store.writer import Writer

_TEXT = {
    "vocab_size": 300,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
}
_EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 24,
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


def save_qwen3_5(folder, experts=False):
    """In bfloat16, with a vision tower, a processor and an MTP tensor. The dense one has tied embeddings."""
    torch.manual_seed(0)
    tied = {"tie_word_embeddings": not experts}
    text = _TEXT | tied | (_EXPERTS if experts else {"intermediate_size": 64})
    kind = "qwen3_5_moe" if experts else "qwen3_5"
    config = AutoConfig.for_model(kind, text_config=text, vision_config=_VISION, **tied)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    # Unlike transformers' default, the published experts are fused.
    model.save_pretrained(folder, save_original_format=False)
    rewrite(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.randn(32, 64).bfloat16()})
    for name in ("preprocessor_config.json", "video_preprocessor_config.json", "vocab.json"):
        (folder / name).write_text("{}")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


def rewrite(model, change):
    tensors = {name: each.clone() for name, each in change(load_file(model / "model.safetensors")).items()}
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


def weights(model):
    return {name: each for path in model.glob("*.safetensors") for name, each in load_file(path).items()}


def run_of(model, *settings, name="run"):
    folder = run_folder(name)
    folder.create()
    folder.recipe.write_text(dump_recipe(load_recipe("starter", [f"model.name={model}", *settings])))
    store = Writer(folder.store)
    store.set(model_folder=str(model))
    store.close()
    return folder


def slime_checkpoint(folder, step, iteration=0):
    path = folder.path / "checkpoints" / f"step-{step:08d}"
    path.mkdir(parents=True)
    manifest = {"format": 1, "trainer": "slime", "step": step, "iteration": iteration}
    (path / "checkpoint.json").write_text(json.dumps(manifest))
    return path
