"""Megatron's arguments for a model, from its config.json alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from appliance.errors import UserError
from appliance.machine.detect import GIB
from appliance.trainers.model.config import HubConfig
from appliance.trainers.model.sizes import HYBRID, Sizes, sizes_of
from appliance.trainers.slime.plan.argv import flags_in, number
from appliance.utils.text import one_line

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", *HYBRID)
_UNTIE = "--untie-embeddings-and-output-weights"
_SIZE_FLAGS = {
    "num_hidden_layers": "--num-layers",
    "hidden_size": "--hidden-size",
    "intermediate_size": "--ffn-hidden-size",
    "num_attention_heads": "--num-attention-heads",
    "num_key_value_heads": "--num-query-groups",
    "head_dim": "--kv-channels",
    "vocab_size": "--vocab-size",
    "num_experts": "--num-experts",
    "num_experts_per_tok": "--moe-router-topk",
    "moe_intermediate_size": "--moe-ffn-hidden-size",
}
_LLAMA3_ROPE = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
"""Megatron has these built in."""
_EXPERT_KERNELS = (
    *("--moe-token-dispatcher-type", "alltoall", "--moe-grouped-gemm", "--moe-permute-fusion"),
    *("--moe-router-dtype", "fp32", "--moe-aux-loss-coeff", "0"),
)


@dataclass(frozen=True)
class ModelShape:
    flags: tuple[str, ...]
    sizes: Sizes

    @property
    def parameters(self) -> int:
        """Of the language model. A vision tower is neither trained nor counted."""
        return self.sizes.parameters

    @property
    def weights_gib(self) -> float:
        return 2 * self.parameters / GIB


@dataclass(frozen=True)
class _Derived:
    field: str
    flag: str
    value: bool | float | str
    """True or False for a switch that must be given, or must not."""

    @property
    def words(self) -> list[str]:
        if isinstance(self.value, bool):
            return [self.flag] * self.value
        return [self.flag, *str(self.value).split()]

    def agrees_with(self, text: str) -> bool:
        if isinstance(self.value, bool):
            return self.value
        return text.replace(", ", ",") == self.value if isinstance(self.value, str) else number(text) == self.value


def read_model(folder: Path, given: Sequence[str] = (), extras: Sequence[str] = ()) -> ModelShape:
    """`given` is slime.model_flags, which join the result. `extras` is slime.flags, only checked for conflicts."""
    config = HubConfig.read(folder)
    if config.kind in FAMILIES:
        sizes = sizes_of(config)
        derived = [*_common(config, sizes), *_family(config, sizes), *_rope(config), *_experts(config, sizes)]
        flags = [word for each in derived for word in each.words] + list(_EXPERT_KERNELS if sizes.experts.count else ())
        _refuse_unsupported(config)
    else:
        sizes = sizes_of(_completed(config, given))
        derived, flags = [each for each in _common(config, sizes) if each.field in config.values], []
        if config.values.get("tie_word_embeddings") is False and _UNTIE not in given:
            raise UserError(
                f"{config.path} has tie_word_embeddings = false, but slime.model_flags lacks {_UNTIE}.", "Add it."
            )
    for key, words in (("slime.model_flags", given), ("slime.flags", extras)):
        _refuse_conflicts(config, derived, key, words)
    return ModelShape((*flags, *given), sizes)


def _common(config: HubConfig, sizes: Sizes) -> Iterator[_Derived]:
    values = (sizes.layers, sizes.hidden, sizes.ffn, sizes.heads, sizes.kv_heads, sizes.head_size, sizes.vocabulary)
    experts = (sizes.experts.count, sizes.experts.active, sizes.experts.ffn)
    for (field, flag), value in zip(_SIZE_FLAGS.items(), (*values, *experts), strict=True):
        yield _Derived(field, flag, value or False)
    yield _Derived("tie_word_embeddings", _UNTIE, not sizes.tied)
    yield _Derived("rms_norm_eps", "--norm-epsilon", config.fraction("rms_norm_eps", 1e-6))
    yield _Derived("rope_theta", "--rotary-base", config.count("rope_theta", 10_000))


def _family(config: HubConfig, sizes: Sizes) -> Iterator[_Derived]:
    hybrid = config.kind in HYBRID
    flags: dict[str, bool | str] = {
        "--group-query-attention": True,
        "--swiglu": True,
        "--disable-bias-linear": True,
        "--normalization": "RMSNorm",
        "--position-embedding-type": "rope",
        "--rotary-interleaved": False,
        "--add-qkv-bias": sizes.qkv_bias,
        "--qk-layernorm": sizes.qk_norm,
        "--apply-layernorm-1p": hybrid,
        "--use-gated-attention": hybrid,
        "--attention-output-gate": hybrid,
        **({"--spec": "slime_plugins.models.qwen3_5 get_qwen3_5_spec"} if hybrid else {}),
    }
    return (_Derived("model_type", flag, value) for flag, value in flags.items())


def _rope(config: HubConfig) -> Iterator[_Derived]:
    share = config.fraction("partial_rotary_factor", 0.25 if config.kind in HYBRID else 1.0)
    yield _Derived("partial_rotary_factor", "--rotary-percent", share)
    rope = config.table("rope_scaling")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "default" and (kind != "llama3" or any(rope.get(key) != value for key, value in _LLAMA3_ROPE.items())):
        raise _unsupported(config, "rope_scaling", "Megatron would number positions differently from the engine")
    yield _Derived("rope_scaling", "--use-rope-scaling", kind == "llama3")
    if kind == "llama3":
        factor = replace(config, values=rope).count("factor")
        yield _Derived("rope_scaling", "--rotary-scaling-factor", float(factor))
        if factor != 8:
            yield _Derived(
                "rope_scaling", "--custom-model-provider-path", "appliance.trainers.slime.worker.rope.scaled_model"
            )


def _experts(config: HubConfig, sizes: Sizes) -> Iterator[_Derived]:
    if not (experts := sizes.experts).count:
        return
    pattern = ",".join(str(int(each)) for each in experts.layers)
    yield _Derived("mlp_only_layers", "--moe-layer-freq", f"[{pattern}]")
    yield _Derived("model_type", "--moe-router-score-function", "softmax")
    normalised = config.kind in HYBRID or config.switch("norm_topk_prob")
    yield _Derived("norm_topk_prob", "--moe-router-pre-softmax", not normalised)
    shared = "shared_expert_intermediate_size"
    yield _Derived(shared, "--moe-shared-expert-intermediate-size", experts.shared_ffn or False)
    yield _Derived(shared, "--moe-shared-expert-gate", bool(experts.shared_ffn))


def _refuse_unsupported(config: HubConfig) -> None:
    """The engine would follow these settings, and the trainer would not, without a word from either."""
    if config.values.get("quantization_config"):
        raise _unsupported(config, "quantization_config", "training needs weights that are not quantized")
    if config.values.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _unsupported(config, "hidden_act", "the trainer would use silu")
    for key in ("attention_bias", "mlp_bias"):
        if config.switch(key) and config.kind != "qwen2":
            raise _unsupported(config, key, "Slime does not carry these biases between trainer and engine")
    if config.switch("use_sliding_window"):
        raise _unsupported(config, "use_sliding_window", "the trainer would attend to the whole episode")
    kinds = ("full_attention", "linear_attention") if config.kind in HYBRID else ("full_attention",)
    if any(each not in kinds for each in config.items("layer_types")):
        raise _unsupported(config, "layer_types", f"the trainer has only {' and '.join(kinds)} for this family")
    if config.kind in HYBRID and not config.switch("attn_output_gate", True):
        raise _unsupported(config, "attn_output_gate", "Slime loads Qwen3.5 only with the gate")


def _unsupported(config: HubConfig, key: str, reason: str) -> UserError:
    return UserError(
        f"{config.path} has {config.shown(key)}, which Slime cannot train: {reason}.",
        "Set model.name to a version of the model without it.",
    )


def _completed(config: HubConfig, given: Sequence[str]) -> HubConfig:
    """The config of an unknown architecture, with the sizes that it lacks taken from the user's flags."""
    if not given:
        classes = one_line(", ".join(map(str, config.items("architectures"))))
        raise UserError(
            f"{config.path}: Megatron's arguments cannot be derived for model_type {config.kind!r}"
            f"{f' ({classes})' if classes else ''}. They can for {', '.join(FAMILIES)}.",
            "Give them in slime.model_flags, as in Slime's scripts/models/. Slime must have a loader for the model.",
        )
    flags = dict(flags_in(given))
    sizes = {field: number(flags[flag]) for field, flag in _SIZE_FLAGS.items() if flag in flags}
    for field in ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"):
        if field not in sizes:
            raise UserError(
                f"slime.model_flags lacks {_SIZE_FLAGS[field]}.",
                f"Give all of Megatron's model arguments there: none are derived for model_type {config.kind!r}.",
            )
    return replace(config, values=sizes | {"tie_word_embeddings": _UNTIE not in flags} | config.values)


def _refuse_conflicts(config: HubConfig, derived: Sequence[_Derived], key: str, words: Sequence[str]) -> None:
    wanted = {each.flag: each for each in derived}
    for flag, text in flags_in(words):
        if (each := wanted.get(flag)) and not each.agrees_with(text):
            raise UserError(
                f"{key} has {one_line(f'{flag} {text}')}, but {config.path} has {config.shown(each.field)}, "
                f"which means {' '.join(each.words) or f'no {flag}'}.",
                f"Remove {flag} from {key}, or correct it.",
            )
