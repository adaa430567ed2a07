"""Loading a model, and finding out whether prefix sharing is exact for it."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.quantization_config import Mxfp4Config

from appliance.errors import UserError
from appliance.trainers.embedded.worker.attention import ATTENTION
from appliance.trainers.embedded.worker.sink_attention import SINK_ATTENTION
from appliance.trainers.model.yarn import added_settings
from appliance.trainers.triton_scratch import provide_scratch_memory
from appliance.utils.text import one_line

# The self-tests' tokens: two sequences that share a prefix.
TRUNK = [5, 9, 14, 7, 21]
BRANCH_A = [11, 30, 8, 6]
BRANCH_B = [17, 12, 25, 19]
_SELF_TEST_TOLERANCE = 1e-3
_TESTED_KINDS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
"""Our tests show that prefix sharing is exact for these. In bfloat16, a self-test could not tell."""


def load_model(folder: str, device: str, context: int = 0, bfloat16: bool = False) -> Any:
    """Load a model without dropout, so that the sampler and the trainer compute the same function.

    It gets YaRN if it needs that for `context` tokens. Its weights are in float32, unless `bfloat16` is set.
    """
    # cuDNN makes and keeps a plan for each length of keys, and has corrupted samples on Blackwell.
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.update(added_settings(Path(folder), context))
        for table in (config, config.get_text_config()):
            for name, value in list(vars(table).items()):
                if isinstance(value, float) and name.endswith(("dropout", "pdrop", "layerdrop")):
                    setattr(table, name, 0.0)
        options: dict[str, Any] = {"dtype": torch.bfloat16 if bfloat16 else torch.float32}
        if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
            # Its own kernels have no backward pass.
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, config=config, trust_remote_code=False, output_loading_info=True, **options
        )
    except (OSError, ValueError, KeyError) as error:
        raise UserError(
            f"transformers cannot load {folder} as a causal language model: {one_line(str(error), 400)}",
            "Check model.name.",
        ) from error
    model, loading_info = loaded
    if missing := sorted(loading_info["missing_keys"]):
        raise UserError(
            f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}.", "Check model.name."
        )
    if config.model_type == "gpt_oss":
        model.set_attn_implementation(SINK_ATTENTION)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias") and hasattr(module, "weight"):
            module.forward = partial(_route_without_autocast, module)
    return model.to(device).eval()


def _route_without_autocast(router: Any, hidden_states: torch.Tensor, *more: Any, **options: Any) -> Any:
    """A router of DeepSeek's kind, such as Nemotron's, scores in float32. Autocast would change its choices."""
    with torch.autocast(hidden_states.device.type, enabled=False):
        return type(router).forward(router, hidden_states.to(router.weight.dtype), *more, **options)


def prepare_gpu_kernels() -> None:
    """Give flash-linear-attention what it needs in order to train."""
    if find_spec("fla"):
        provide_scratch_memory(lambda size: torch.empty(size, dtype=torch.int8, device="cuda"))


def adopt_tree_attention(model: Any, context: int, self_test: Callable[[], torch.Tensor]) -> str:
    """Give the model our tree attention if that is exact for it. Otherwise return why it cannot share prefixes.

    `self_test` returns the logprobs after TRUNK + BRANCH_A and after TRUNK + BRANCH_B, computed with tree attention.
    """

    def run_with_tree_attention() -> torch.Tensor:
        model.set_attn_implementation(ATTENTION)
        return self_test()

    if reason := _config_obstacle(model, context):
        return reason
    if model.dtype != torch.float32:
        if model.config.model_type not in _TESTED_KINDS:
            return "only float32 could show that it is exact"
        model.set_attn_implementation(ATTENTION)
        return ""
    original_attention = _attention_name(model)
    reason = _self_test_failure(model, run_with_tree_attention)
    if reason and _attention_name(model) != original_attention:
        model.set_attn_implementation(original_attention)
    return reason


def _attention_name(model: Any) -> Any:
    # transformers has a public way to set it, and none to read it.
    return model.config._attn_implementation  # noqa: SLF001


def _config_obstacle(model: Any, context: int) -> str:
    """What in the configuration rules out prefix sharing, or nothing. A short self-test would miss these."""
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


def _self_test_failure(model: Any, self_test: Callable[[], torch.Tensor]) -> str:
    """How the self-test's logprobs differ from those of the model's own forward pass, or nothing."""
    with torch.no_grad():
        rows = torch.tensor([TRUNK + BRANCH_A, TRUNK + BRANCH_B], device=model.device)
        expected = model(input_ids=rows, use_cache=False).logits[:, -1].log_softmax(-1)
        try:
            gap = float((self_test() - expected).abs().max())
        except Exception as error:  # An unknown architecture can fail in any way, and the plain path remains.
            return f"its self-test raised {type(error).__name__}: {one_line(str(error))}"
    return "" if gap < _SELF_TEST_TOLERANCE else f"its self-test was off by {gap:.2g}"
