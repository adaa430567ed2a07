"""Loading a model, and finding out whether our short cuts are exact for it."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from appliance.errors import UserError
from appliance.trainers.embedded.worker.attention import ATTENTION
from appliance.utils.text import one_line

TRUNK, BRANCH_A, BRANCH_B = [5, 9, 14, 7, 21], [11, 30, 8, 6], [17, 12, 25, 19]
"""Tokens for self-tests: two sequences that share a prefix."""


def load_model(folder: str, device: str) -> Any:
    """In float32 and without dropout, so that the sampler and the trainer compute the same function."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for each in (config, config.get_text_config()):
            for name, value in list(vars(each).items()):
                if isinstance(value, float) and name.endswith(("dropout", "pdrop", "layerdrop")):
                    setattr(each, name, 0.0)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, KeyError) as error:
        raise UserError(
            f"transformers cannot load {folder} as a causal language model: {one_line(str(error), 400)}",
            "Check model.name.",
        ) from error
    model, found = loaded
    if missing := sorted(found["missing_keys"]):
        raise UserError(
            f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}.", "Check model.name."
        )
    return model.to(device).eval()


def to_bfloat16(model: Any) -> None:
    """After the self-tests, whose tolerance is for float32. Buffers stay: the rotary frequencies need their digits."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()


def is_bfloat16(model: Any) -> bool:
    """Whether its weights were saved so, and lose nothing by it."""
    return all(each.equal(each.bfloat16().to(each.dtype)) for each in model.parameters())


def adopt_tree_attention(model: Any, context: int, short_cut: Callable[[], torch.Tensor]) -> str:
    """Give the model our attention if `short_cut` is exact with it. Otherwise say why it cannot share prefixes."""

    def with_ours() -> torch.Tensor:
        model.set_attn_implementation(ATTENTION)
        return short_cut()

    usual = model.config._attn_implementation
    why = why_not_shared(model, context) or why_not_exact(model, with_ours)
    if why and model.config._attn_implementation != usual:
        model.set_attn_implementation(usual)
    return why


def why_not_shared(model: Any, context: int) -> str:
    """What in the configuration rules out prefix sharing. A short self-test would miss these."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or getattr(config, "attention_layers", None) or [])
    if kinds - {"full_attention", "sliding_attention", "global"}:
        return "it has layers other than plain attention"
    window = getattr(config, "sliding_window", None)
    if window and window < context and kinds != {"full_attention"}:
        return "it has a sliding window"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its attention scores"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its positions depend on the length of the sequence"
    return ""


def why_not_exact(model: Any, short_cut: Callable[[], torch.Tensor]) -> str:
    """`short_cut` gives logprobs after TRUNK + BRANCH_A and after TRUNK + BRANCH_B. Compare them with the model's."""
    with torch.no_grad():
        rows = torch.tensor([TRUNK + BRANCH_A, TRUNK + BRANCH_B], device=model.device)
        wanted = model(input_ids=rows, use_cache=False).logits[:, -1].log_softmax(-1)
        try:
            gap = float((short_cut() - wanted).abs().max())
        except Exception as error:  # An unknown architecture can fail in any way, and the plain path remains.
            return f"its self-test raised {type(error).__name__}: {one_line(str(error))}"
    return "" if gap < 1e-3 else f"its self-test was off by {gap:.2g}"
