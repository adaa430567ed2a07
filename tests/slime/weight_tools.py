"""`python weight_tools.py FUNCTION JSON`, in the CPU stack, for test_export.py."""

import json
import re
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import megatron_format
import torch
from safetensors.torch import load_file

from appliance.trainers.slime.worker.parser import strict_parsing

_LINEAR = "A_log dt_bias conv1d.weight norm.weight out_proj.weight " + " ".join(
    f"in_proj_{part}.weight" for part in ("qkv", "z", "a", "b")
)
_FULL = "linear_qkv.weight linear_qkv.layer_norm_weight linear_proj.weight q_layernorm.weight k_layernorm.weight"
_DENSE = "mlp.linear_fc1.weight mlp.linear_fc1.layer_norm_weight mlp.linear_fc2.weight"
_SPARSE = (
    "pre_mlp_layernorm.weight mlp.router.weight mlp.shared_experts.gate_weight mlp.shared_experts.linear_fc1.weight "
    "mlp.shared_experts.linear_fc2.weight mlp.experts.experts.linear_fc1.weight mlp.experts.experts.linear_fc2.weight"
)


class _ParsedError(Exception):
    pass


def conversion_arguments(tools, flags):
    tool = runpy.run_path(f"{tools}/convert_hf_to_torch_dist.py")
    with strict_parsing(flags), patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        return tool["get_args"]()


def parse(tools, conversions, exports):
    for flags in conversions:
        print("Parsed", conversion_arguments(tools, flags).save)
    for flags in exports:
        # The exporter has its parser in its main block, whose first act on the files is to load the arguments.
        with strict_parsing(flags), patch("torch.load", side_effect=_ParsedError) as load:
            try:
                runpy.run_path(f"{tools}/convert_torch_dist_to_hf.py", run_name="__main__")
            except _ParsedError:
                print("Parsed", Path(load.call_args.args[0]).parent)


def rewrite(model, real, copy):
    """`real` is Megatron's own checkpoint of `model`. `copy` gets the one of `megatron_format`."""
    args, state = torch.load(f"{real}/common.pt", weights_only=False)["args"], load_file(f"{model}/model.safetensors")
    read = megatron_format.read_checkpoint(args, Path(real))
    torch.testing.assert_close({name: read[name] for name in state}, state, atol=0, rtol=0)
    megatron_format.write_checkpoint(state, args, Path(copy))
    layouts = [megatron_format.dcp.FileSystemReader(each).read_metadata().state_dict_metadata for each in (real, copy)]
    shapes = [{key: each.size for key, each in layout.items() if hasattr(each, "size")} for layout in layouts]
    assert shapes[0] == shapes[1], shapes


def write_qwen3_5(tools, cases):
    """Its layers need GPU kernels, so Megatron cannot build it here. The tensors are those of Slime's own loader."""
    from slime.backends.megatron_utils.hf_to_megatron.common import SafetensorReader
    from slime.backends.megatron_utils.hf_to_megatron.qwen3_5 import qwen3_5_hf_tensor
    from transformers import AutoConfig

    for flags in cases:
        args = conversion_arguments(tools, flags)
        reader, config = SafetensorReader(args.hf_checkpoint), AutoConfig.from_pretrained(args.hf_checkpoint)
        linear = ["input_layernorm.weight", *(f"linear_attn.{each}" for each in _LINEAR.split())]
        keys = ["embedding.word_embeddings.weight", *["output_layer.weight"] * args.untie_embeddings_and_output_weights]
        padding = (0, 0, 0, args.padded_vocab_size - args.vocab_size)
        tensors = {key: torch.nn.functional.pad(qwen3_5_hf_tensor(key, reader, config), padding) for key in keys}
        keys = ["decoder.final_layernorm.weight"]
        for layer, attention in enumerate((linear, _FULL.split())):
            inside = [f"self_attention.{each}" for each in attention] + (
                _SPARSE if args.num_experts else _DENSE
            ).split()
            keys += [f"decoder.layers.{layer}.{each}" for each in inside]
        tensors |= {
            key: qwen3_5_hf_tensor(re.sub(r"\.experts\.experts", ".experts", key), reader, config) for key in keys
        }
        megatron_format.write_tensors(tensors, args, Path(args.save))


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
