"""Runs in the stack. Parses many command lines in one process, and builds what Megatron and SGLang make of each."""

import json
import sys
from pathlib import Path

import torch
from megatron.training.arguments import core_transformer_config_from_args
from sglang.srt.server_args import ServerArgs
from slime.backends.sglang_utils.sglang_engine import _compute_server_args

from appliance.errors import UserError
from appliance.trainers.slime.worker.parser import parse_flags


def outcome(flags):
    try:
        args = parse_flags(flags)
    except UserError as error:
        return {"refused": error.cause}
    values = {key: repr(value) for key, value in vars(args).items()}
    # These two fusions only ask whether Transformer Engine is installed.
    args.apply_rope_fusion = args.moe_permute_fusion = False
    core_transformer_config_from_args(args)
    options, _ = _compute_server_args(args, 0, "127.0.0.1:15001", 15002, "127.0.0.1", 15000, base_gpu_id=0)
    # With overlap, SGLang's cache for linear attention insists on CUDA.
    engine = ServerArgs(**options | {"device": "cpu", "disable_overlap_schedule": True})
    engine.check_server_args()
    return {"args": values, "context": engine.context_length}


# Megatron asks before it allows grouped experts.
torch.cuda.get_device_capability = lambda *_: (9, 0)
path = Path(sys.argv[1])
path.write_text(json.dumps({name: outcome(flags) for name, flags in json.loads(path.read_text()).items()}))
