"""Runs in the stack. Builds the model with and without our provider, and saves each one's rotary frequencies."""

import json
import sys
from pathlib import Path

import fake_cuda
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.training.global_vars import set_args
from slime.backends.megatron_utils.model_provider import get_model_provider_func
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from appliance.trainers.slime.worker.parser import parse_flags

args = parse_flags(sys.argv[2:])
fake_cuda.install()
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel()
tensor_parallel.model_parallel_cuda_manual_seed(0)
args.apply_rope_fusion, args.no_persist_layer_norm = False, True
set_args(args)
found = {"transformers": LlamaRotaryEmbedding(AutoConfig.from_pretrained(args.hf_checkpoint))}
found["ours"] = get_model_provider_func(args)().rotary_pos_emb
args.custom_model_provider_path = None
found["slime"] = get_model_provider_func(args)().rotary_pos_emb
Path(sys.argv[1]).write_text(json.dumps({name: each.inv_freq.tolist() for name, each in found.items()}))
