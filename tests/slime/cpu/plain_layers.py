"""In plain torch, the layers of Transformer Engine that Slime depends on, with their parameters' names."""

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import transformer_block
from megatron.core.transformer.identity_op import IdentityOp
from torch.nn import functional


class Norm(torch.nn.RMSNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


class NormedLinear(ColumnParallelLinear):
    def __init__(self, inputs, outputs, *, config, **options):
        super().__init__(inputs, outputs, config=config, **options)
        self.layer_norm_weight = torch.nn.Parameter(torch.ones(inputs, dtype=config.params_dtype))
        self.layer_norm_weight.sequence_parallel = config.sequence_parallel

    def forward(self, hidden):
        weight = self.layer_norm_weight
        return super().forward(functional.rms_norm(hidden, weight.shape, weight, self.config.layernorm_epsilon))


class PackedAttention(torch.nn.Module):
    def __init__(self, **_options):
        super().__init__()

    def forward(self, query, key, value, _mask, packed_seq_params, **_options):
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        sequences = zip(*(each.transpose(0, 1).split(lengths, 1) for each in (query, key, value)), strict=True)
        parts = [functional.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in sequences]
        return torch.cat(parts, 1).transpose(0, 1).flatten(1)


def layer_spec(**options):
    transformer_block.LayerNormImpl = Norm
    spec = get_gpt_layer_local_spec(normalization="RMSNorm", **options)
    layer = spec.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = IdentityOp
    layer.self_attention.submodules.linear_qkv = layer.mlp.submodules.linear_fc1 = NormedLinear
    layer.self_attention.submodules.core_attention = PackedAttention
    layer.sharded_state_dict_keys_map = {}
    return spec
