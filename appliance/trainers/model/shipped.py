"""The dimensions of the models that the shipped recipes name, so that those can be planned without the network.

They also choose a machine's default recipe. A run itself plans with the model's own config.json.
"""

_Settings = dict[str, object]


def _transformer(kind: str, layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, tied: bool) -> _Settings:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
    }


def _text(vocabulary: int, positions: int, rotary_base: int) -> _Settings:
    return {"vocab_size": vocabulary, "max_position_embeddings": positions, "rope_theta": rotary_base}


def _experts(ffn: int) -> _Settings:
    routing = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    return {**routing, "moe_intermediate_size": ffn, "head_dim": 128}


_QWEN3 = _text(vocabulary=151_936, positions=40_960, rotary_base=1_000_000)
_QWEN3_2507 = _text(vocabulary=151_936, positions=262_144, rotary_base=5_000_000)
_QWEN35 = _text(vocabulary=248_320, positions=262_144, rotary_base=10_000_000)
_SMOL = _text(vocabulary=49_152, positions=8192, rotary_base=100_000) | {"rms_norm_eps": 1e-5}
_GPT_OSS: _Settings = {
    **_text(vocabulary=201_088, positions=131_072, rotary_base=150_000),
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
_NEMOTRON: _Settings = {
    **_text(vocabulary=131_072, positions=262_144, rotary_base=10_000),
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "head_dim": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_groups": 8,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "conv_kernel": 4,
}
_CODER_NEXT: _Settings = {
    **_QWEN3_2507,
    "head_dim": 256,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

SHIPPED_MODELS: dict[str, _Settings] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _transformer("llama", 30, 576, 1536, 9, 3, tied=True) | _SMOL,
    "HuggingFaceTB/SmolLM2-360M-Instruct": _transformer("llama", 32, 960, 2560, 15, 5, tied=True) | _SMOL,
    "Qwen/Qwen3-1.7B": _transformer("qwen3", 28, 2048, 6144, 16, 8, tied=True) | _QWEN3,
    "Qwen/Qwen3-4B": _transformer("qwen3", 36, 2560, 9728, 32, 8, tied=True) | _QWEN3,
    "Qwen/Qwen3-8B": _transformer("qwen3", 36, 4096, 12288, 32, 8, tied=False) | _QWEN3,
    "Qwen/Qwen3-14B": _transformer("qwen3", 40, 5120, 17408, 40, 8, tied=False) | _QWEN3,
    "Qwen/Qwen3-32B": _transformer("qwen3", 64, 5120, 25600, 64, 8, tied=False) | _QWEN3,
    "Qwen/Qwen3-30B-A3B": _transformer("qwen3_moe", 48, 2048, 6144, 32, 4, tied=False) | _QWEN3 | _experts(768),
    "Qwen/Qwen3-235B-A22B-Instruct-2507": (
        _transformer("qwen3_moe", 94, 4096, 12288, 64, 4, tied=False) | _QWEN3_2507 | _experts(1536)
    ),
    "Qwen/Qwen3.5-4B": _transformer("qwen3_5", 32, 2560, 9216, 16, 4, tied=True) | _QWEN35,
    "Qwen/Qwen3.5-9B": _transformer("qwen3_5", 32, 4096, 12288, 16, 4, tied=False) | _QWEN35,
    "Qwen/Qwen3-Coder-Next": _transformer("qwen3_next", 48, 2048, 5120, 16, 2, tied=False) | _CODER_NEXT,
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (
        _transformer("nemotron_h", 52, 2688, 1856, 32, 2, tied=False) | _NEMOTRON
    ),
    "openai/gpt-oss-20b": _transformer("gpt_oss", 24, 2880, 2880, 64, 8, tied=False) | _GPT_OSS,
}
"""By hub id, the settings that differ from what `HubConfig`'s readers assume for the model's family."""
