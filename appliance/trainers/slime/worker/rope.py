"""Llama 3's rotary scaling with the checkpoint's own factor.

Slime never hands --rotary-scaling-factor to the model, so Megatron uses 8, where Llama 3.2 and its engine use 32.
"""

from copy import copy
from functools import partial
from typing import Any
from unittest.mock import patch


def scaled_model(pre_process: bool = True, post_process: bool = True, vp_stage: int | None = None) -> Any:
    """For --custom-model-provider-path: Slime's own model, built with the factor."""
    from megatron.training import get_args
    from slime.backends.megatron_utils import model_provider

    arguments = copy(get_args())
    arguments.custom_model_provider_path = None
    scaled = partial(model_provider.GPTModel, rope_scaling_factor=arguments.rotary_scaling_factor)
    with patch.object(model_provider, "GPTModel", scaled):
        return model_provider.get_model_provider_func(arguments)(pre_process, post_process, vp_stage=vp_stage)
