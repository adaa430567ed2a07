"""Random weights in the shapes of the shipped models. Nothing is downloaded."""

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM

from appliance.trainers.model.config import HubConfig
from appliance.trainers.model.shipped import SHIPPED_MODELS
from appliance.trainers.model.sizes import sizes_of
from tests.support.models import FAMILIES

_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
ONE_LAYER_OF_EACH_KIND = {
    "qwen3": ("Qwen/Qwen3-8B", {"num_hidden_layers": 2}),
    "qwen3_moe": ("Qwen/Qwen3-30B-A3B", {"num_hidden_layers": 2}),
    "qwen3_5_text": ("Qwen/Qwen3.5-4B", _HYBRID),
    "qwen3_next": ("Qwen/Qwen3-Coder-Next", _HYBRID),
    "gpt_oss": ("openai/gpt-oss-20b", {"num_hidden_layers": 2}),
    "nemotron_h": ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", {"hybrid_override_pattern": "ME*"}),
}
WHOLE = {"qwen3": "Qwen/Qwen3-4B", "qwen3_5_text": "Qwen/Qwen3.5-4B"}


def shipped_settings(family, whole=False):
    """The family's model at its real width. Unless it is `whole`, it has one layer of each kind, or two."""
    name, fewer_layers = ONE_LAYER_OF_EACH_KIND[family]
    return unquantized(SHIPPED_MODELS[WHOLE[family]] if whole else SHIPPED_MODELS[name] | fewer_layers)


def unquantized(settings):
    """Settings from which transformers builds a plain model. Nemotron's layers are counted from their pattern."""
    left_out = {"quantization_config", "num_hidden_layers" if "hybrid_override_pattern" in settings else ""}
    return {key: value for key, value in settings.items() if key not in left_out}


def toy_settings(family):
    kind = SHIPPED_MODELS[ONE_LAYER_OF_EACH_KIND[family][0]]["model_type"]
    return FAMILIES[family] | {"model_type": kind, "vocab_size": 256, "initializer_range": 0.1}


def sizes_for(settings, folder):
    return sizes_of(HubConfig(folder, settings))


def random_model(family, settings, device):
    config = AutoConfig.for_model(family, **{key: value for key, value in settings.items() if key != "model_type"})
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def save_random_model(family, settings, device, folder):
    random_model(family, settings, device).save_pretrained(folder)
    Tokenizer(models.WordLevel({"?": 0}, "?")).save(str(folder / "tokenizer.json"))
    return folder
