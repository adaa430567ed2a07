"""Warnings about settings of training that are allowed, but probably not what was meant."""

from appliance.recipe.schema import Recipe
from appliance.recipe.teacher_table import TeacherConfig
from appliance.recipe.train_table import TrainConfig

_DEFAULTS = TrainConfig()
_WIDE_FOR_SEQUENCES = 0.05
_SLOW_FOR_LORA = 2e-6


def loss_notes(train: TrainConfig) -> list[str]:
    notes = []
    if train.updates_per_step == 1 and train.importance_cap:
        no_effect = (
            "clips nothing here: with one update a step, the ratio is always 1. "
            "Raise train.updates_per_step, or set train.importance_cap = 0."
        )
        if train.ratio == "sequence":
            notes.append(f'train.ratio = "sequence" {no_effect}')
        if train.dual_clip:
            notes.append(f"train.dual_clip {no_effect}")
    if train.ratio == "sequence" and max(train.clip_low, train.clip_high) >= _WIDE_FOR_SEQUENCES:
        notes.append(
            f"A sequence's ratio stays close to 1, so a range of -{train.clip_low:g} to +{train.clip_high:g} will "
            "seldom clip it. GSPO's authors use train.clip_low = 3e-4 and train.clip_high = 4e-4."
        )
    if train.dppo_key and (train.clip_low, train.clip_high) != (_DEFAULTS.clip_low, _DEFAULTS.clip_high):
        notes.append(f"train.clip_low and train.clip_high have no effect, since {train.dppo_key} replaces the clip.")
    if train.loss_mean == "constant" and train.scale_by_std:
        notes.append('train.loss_mean = "constant" is half of Dr. GRPO. The other half is train.scale_by_std = false.')
    if train.lora_rank and 0 < train.lr <= _SLOW_FOR_LORA:
        notes.append(f"train.lr = {train.lr:g} suits full weights. LoRA needs about ten times as much.")
    if train.lora_layers and not train.lora_rank:
        notes.append("train.lora_layers has no effect, since this run trains all weights.")
    if train.warmup_steps > train.steps:
        notes.append(
            f"The run ends after {train.steps} steps, before train.warmup_steps = {train.warmup_steps} "
            "have brought the rate to train.lr."
        )
    return notes


def refresh_notes(recipe: Recipe) -> list[str]:
    every = recipe.tasks.refresh_every
    if not every:
        is_unused = recipe.tasks.refresh_by_policy > 0
        return ["tasks.refresh_by_policy has no effect without tasks.refresh_every."] if is_unused else []
    notes = []
    if every + 2 > recipe.train.steps:
        notes.append(
            f"With tasks.refresh_every = {every}, no task is made in time for a run of {recipe.train.steps} steps."
        )
    if recipe.train.draw != _DEFAULTS.draw:
        notes.append("train.draw has no effect, since a run with tasks.refresh_every draws in a way of its own.")
    return notes


def teacher_notes(recipe: Recipe) -> list[str]:
    if not recipe.teacher.enabled:
        is_unused = recipe.teacher != TeacherConfig()
        return ["The [teacher] table has no effect without teacher.name or teacher.url."] if is_unused else []
    if recipe.train.temperature == 1:
        return []
    return [
        f"The teacher's logprobs are at a temperature of 1, so the model learns to sample like it at "
        f"train.temperature = {recipe.train.temperature:g}, and not at 1."
    ]
