"""Runs in the stack. Trains one update on Slime's real ranks, without Ray or engines, for each case in a file.

A case has Slime's `flags`, the `lengths` of each data-parallel rank's samples, the `share` of tokens that are trained,
and whether it takes our logits or Slime's `stock` ones. Each rank saves its loss, gradients and peak memory.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import fake_cuda
import torch
import torch.distributed as dist
from megatron.core import mpu
from megatron.core.distributed import finalize_model_grads
from megatron.core.utils import get_model_config
from slime.backends.megatron_utils import initialize, loss, model
from slime.backends.megatron_utils.data import DataIterator
from slime.utils.distributed_utils import init_gloo_group

from appliance.trainers.schedule import Schedule
from appliance.trainers.slime.worker import settings
from appliance.trainers.slime.worker.parser import parse_flags


def resident_bytes(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def made_up_batch(case, vocabulary):
    """Each sample is a micro-batch. One of two tokens is padding, with no loss."""
    chance = torch.Generator().manual_seed(mpu.get_data_parallel_rank())
    lengths = case["lengths"]
    replies = [max(1, length - 3) for length in lengths]
    masks = [(torch.rand(reply, generator=chance) < case["share"]).int() * (reply > 1) for reply in replies]
    return {
        "tokens": [torch.randint(vocabulary, [length], generator=chance) for length in lengths],
        "total_lengths": lengths,
        "response_lengths": replies,
        "loss_masks": masks,
        "rollout_mask_sums": torch.tensor([float(mask.sum()) for mask in masks]),
        "advantages": [torch.randn(1, generator=chance).expand(reply) for reply in replies],
        "rollout_log_probs": [mask * -(6 + 3 * torch.rand(len(mask), generator=chance)) for mask in masks],
    }


def train(case, arguments, rank, out):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(arguments.world_size))
    dist.init_process_group(init_method=f"file://{out}.rendezvous", rank=rank, world_size=arguments.world_size)
    init_gloo_group()
    arguments.rank = rank
    before = resident_bytes("VmRSS")
    initialize.init(arguments)
    chunks, optimizer, scheduler = model.setup_model_and_optimizer(arguments)
    weights = dict(chunks[0].named_parameters())
    batch = made_up_batch(case, arguments.vocab_size)
    count = len(batch["tokens"])
    iterator = DataIterator(batch, [[index] for index in range(count)])

    if arguments.use_kl_loss:
        # The reference model is the policy with all its weights halved.
        for scale in (0.5, 2):
            for weight in weights.values():
                weight.data *= scale
            if scale < 1:
                batch |= model.forward_only(
                    loss.get_log_probs_and_entropy, arguments, chunks, [iterator], [count], "ref_"
                )

    gradients = {}
    step = optimizer.step

    def note_gradients_and_step():
        if case.get("gradients"):
            gradients.update((name, weight.main_grad.flatten().tolist()) for name, weight in weights.items())
        return step()

    optimizer.step = note_gradients_and_step
    get_model_config(chunks[0]).finalize_model_grads_func = finalize_model_grads
    for _ in range(case.get("updates", 1)):
        metrics, norm = model.train_one_step(
            arguments, 1, 0, [iterator.reset()], chunks, optimizer, scheduler, count, 4
        )
    metrics = {name: float(value) for name, value in (metrics | {"grad_norm": norm}).items()}
    found = {"metrics": metrics, "gradients": gradients, "peak_bytes": resident_bytes("VmHWM") - before}
    Path(f"{out}.{rank}").write_text(json.dumps(found))


def run(case, out):
    arguments = parse_flags(case["flags"])
    arguments.appliance = settings.SlimeSettings("", str(out.parent), 0, 1, 1, Schedule(2, 0, "none"), 0)
    if case["stock"]:
        arguments.custom_megatron_init_path = None
        arguments.custom_megatron_before_log_prob_hook_path = None
        arguments.custom_megatron_before_train_step_hook_path = None
    settings._LOGITS_AT_ONCE = case.get("logits_at_once", settings._LOGITS_AT_ONCE)
    fake_cuda.install()
    in_processes([(train, case, arguments, rank, out) for rank in range(arguments.world_size)])


def in_processes(calls):
    """They are forked, since importing the stack takes far longer than a case."""
    processes = [multiprocessing.get_context("fork").Process(target=work, args=rest) for work, *rest in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("A rank failed.")


if __name__ == "__main__":
    # Slime's parser loads SGLang, which the cases then share.
    file = Path(sys.argv[1])
    cases = json.loads(file.read_text())
    parse_flags(cases[0]["flags"])
    for number, case in enumerate(cases):
        in_processes([(run, case, file.with_name(f"case-{number}"))])
