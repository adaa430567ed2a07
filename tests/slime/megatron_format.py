"""A dense Llama or Qwen model in Megatron's `torch_dist` layout. Runs in the CPU stack.

test_export.py holds this layout against a checkpoint that Megatron wrote.
"""

import copy
import json
import warnings

import torch
import torch.distributed.checkpoint as dcp

_OUTER = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
# Each of Megatron's tensors holds these of every layer.
_IN_LAYERS = {
    "self_attention.linear_qkv.layer_norm_weight": ["input_layernorm.weight"],
    "self_attention.linear_qkv.weight": [f"{each}.weight" for each in _QKV],
    "self_attention.linear_qkv.bias": [f"{each}.bias" for each in _QKV],
    "self_attention.q_layernorm.weight": ["self_attn.q_norm.weight"],
    "self_attention.k_layernorm.weight": ["self_attn.k_norm.weight"],
    "self_attention.linear_proj.weight": ["self_attn.o_proj.weight"],
    "mlp.linear_fc1.layer_norm_weight": ["post_attention_layernorm.weight"],
    "mlp.linear_fc1.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "mlp.linear_fc2.weight": ["mlp.down_proj.weight"],
}


def write_checkpoint(state, args, iteration_folder):
    """Keeps the tensors' type. With tied embeddings, `lm_head.weight` is left out."""
    tensors = {}
    for key, name in _OUTER.items():
        if key != "output_layer.weight" or args.untie_embeddings_and_output_weights:
            padding = (0, 0, 0, args.padded_vocab_size - args.vocab_size) if state[name].dim() == 2 else (0, 0)
            tensors[key] = torch.nn.functional.pad(state[name].detach(), padding)
    for key, names in _IN_LAYERS.items():
        if f"model.layers.0.{names[0]}" in state:
            layers = [[state[f"model.layers.{n}.{name}"].detach() for name in names] for n in range(args.num_layers)]
            tensors[f"decoder.layers.{key}"] = torch.stack([_joined(parts, args) for parts in layers])
    write_tensors(tensors, args, iteration_folder)


def write_tensors(tensors, args, iteration_folder):
    """`tensors` have Megatron's names and shapes already."""
    iteration_folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(tensors, checkpoint_id=iteration_folder, no_dist=True)
    torch.save({"args": copy.copy(args), "checkpoint_version": 3.0}, iteration_folder / "common.pt")
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    versions = {f"{name}_version": 1 for name in backends}
    (iteration_folder / "metadata.json").write_text(json.dumps(backends | versions))


def read_checkpoint(args, iteration_folder):
    """A whole Hugging Face state: with tied embeddings, `lm_head.weight` is the embedding."""
    described = dcp.FileSystemReader(iteration_folder).read_metadata().state_dict_metadata
    keys = [key for key in [*_OUTER, *(f"decoder.layers.{key}" for key in _IN_LAYERS)] if key in described]
    tensors = {key: torch.empty(described[key].size, dtype=described[key].properties.dtype) for key in keys}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, checkpoint_id=iteration_folder, no_dist=True)
    outer = {name: tensors[key] for key, name in _OUTER.items() if key in tensors}
    state = {name: each[: args.vocab_size] if each.dim() == 2 else each for name, each in outer.items()}
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    for key, names in _IN_LAYERS.items():
        for n, joined in enumerate(tensors.get(f"decoder.layers.{key}", [])):
            parts = _split(joined, len(names), args)
            state |= {f"model.layers.{n}.{name}": part.clone() for name, part in zip(names, parts, strict=True)}
    return state


def _joined(parts, args):
    """Queries, keys and values lie together by key head."""
    if len(parts) < 3:
        return torch.cat(parts)
    return torch.cat([part.unflatten(0, (_groups(args), -1)) for part in parts], dim=1).flatten(0, 1)


def _split(joined, count, args):
    if count < 3:
        return joined.chunk(count)
    grouped, queries = joined.unflatten(0, (_groups(args), -1)), args.num_attention_heads // _groups(args)
    head = grouped.shape[1] // (queries + 2)
    return [part.flatten(0, 1) for part in grouped.split([queries * head, head, head], dim=1)]


def _groups(args):
    return args.num_query_groups if args.group_query_attention else args.num_attention_heads
