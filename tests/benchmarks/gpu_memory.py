"""The embedded learner's peak memory and speed on a GPU, for the shipped LoRA recipes, beside the plan's estimate.

    bash launch.sh benchmark gpu_memory [key=value ...] [--recipes NAME ...]

Each model has its real shape and random weights, so nothing is downloaded. The learner first trains an episode of full
length, as a rehearsal does. It then trains a group of four episodes, which share a prompt and have two fifths of their
later tokens trained. That step is timed. Memory outside PyTorch is CUDA's own, and that of any other program.
"""

import argparse
import gc
import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from appliance.machine.detect import GIB
from appliance.recipe.loading import load_recipe
from appliance.trainers.embedded.plan.learner_memory import LearnerMemory
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.model.shipped import SHIPPED_MODELS
from appliance.trainers.protocol import Command
from tests.gpu import shapes
from tests.support.training import segment, settings_for

RECIPES = [
    *(f"swegym-qwen3-{size}b-qlora" for size in (4, 8, 14, 32)),
    "swegym-gpt-oss-20b-lora",
    "swegym-nemotron-3-nano-lora",
]
PROMPT_TOKENS = 2000
TURN_TOKENS = 500


def full_episode(vocabulary, context):
    tokens = random.Random(0).choices(range(vocabulary), k=context)
    return Command("train", 1, (segment(0, 0, 1.0, tokens[:1], tokens[1:]),), 1)


def group_of_four(vocabulary, context):
    """The episodes fill about a quarter of the context, a half, three quarters and all of it."""
    generator = random.Random(1)

    def tokens(count):
        return generator.choices(range(vocabulary), k=count)

    prompt = tokens(PROMPT_TOKENS)
    segments = []
    for episode in range(4):
        turns = ((episode + 1) * context // 4 - PROMPT_TOKENS) // TURN_TOKENS
        parts = [tokens(TURN_TOKENS * fifths // 5) for _ in range(turns) for fifths in (2, 3)]
        segments.append(segment(0, episode, (-1.0) ** episode, prompt, *parts))
    return Command("train", 2, tuple(segments), 4)


def random_learner(recipe, model_settings, shares_prefixes):
    """Only the reading of weights is replaced. The GPU draws them, since the host would take minutes."""
    dtype = torch.bfloat16 if recipe.train.lora_rank else torch.float32
    model = shapes.random_model(model_settings["model_type"], model_settings, "cuda").to("cpu")
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    options = recipe.train.model_dump(include={"lora_rank", "quantize", "optimizer"})
    options |= {"context": recipe.model.context, "bfloat16": True, "whole_segments": not shares_prefixes}
    with TemporaryDirectory() as folder, patch.object(AutoModelForCausalLM, "from_pretrained") as load:
        model.config.save_pretrained(folder)
        load.return_value = model, {"missing_keys": []}
        return Learner(settings_for(folder, **options))


def outside_pytorch_gib():
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved()) / GIB


def measure(name, settings, shares_prefixes):
    recipe = load_recipe(name, settings)
    context = recipe.model.context
    model_settings = shapes.unquantized(SHIPPED_MODELS[recipe.model.name])
    sizes = shapes.sizes_for(model_settings, Path(name))
    layout = {"ranks": 1, "number_bytes": 2, "shares_prefixes": shares_prefixes}
    estimate = sum(LearnerMemory(sizes=sizes, train=recipe.train, context=context, **layout).terms.values())

    learner = random_learner(recipe, model_settings, shares_prefixes)
    rehearsed = learner.train(full_episode(model_settings["vocab_size"], context))["peak_gpu_gib"]
    group = group_of_four(model_settings["vocab_size"], context)
    began = time.perf_counter()
    peak = learner.train(group)["peak_gpu_gib"]
    speed = sum(len(each.tokens) for each in group.segments) / (time.perf_counter() - began)
    print(
        f"{name}{', shared prefixes' * shares_prefixes}: estimate {estimate:.1f} GiB; "
        f"{torch.cuda.max_memory_allocated() / GIB:.1f} in tensors; reserved {rehearsed:.1f} for one episode and "
        f"{peak:.1f} for the group; {outside_pytorch_gib():.1f} outside PyTorch; {speed:,.0f} tokens a second",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU, and a PyTorch that was built for CUDA.\n")
    for name in arguments.recipes:
        for shares in (False, True) if "-qwen3-" in name else (False,):
            measure(name, arguments.settings, shares)
            gc.collect()
            torch.cuda.empty_cache()
