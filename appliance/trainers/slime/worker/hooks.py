"""What Slime calls, by import path, in its own processes. The driver leaves our settings in `arguments.appliance`."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from slime.utils import logging_utils
from slime.utils.types import Sample

from appliance.trainers.protocol import Command, SupervisorClient
from appliance.trainers.slime.worker import metrics
from appliance.trainers.slime.worker.batches import Row, padded
from appliance.trainers.slime.worker.nodes import on_driver


def rollout(arguments: Namespace, step: int, _source: object, evaluation: bool = False) -> list[list[Sample]]:
    """Never waits: the driver calls for a step only once the supervisor has given its order, which it then repeats."""
    order = on_driver(arguments, SupervisorClient(f"{arguments.appliance.sockets}/supervisor.sock").poll)
    if (order.kind, order.step) != ("train", step):
        raise RuntimeError(f"The order to train step {step} has become {order.kind!r} for step {order.step}.")
    return samples(rows_of(arguments, order))


def rows_of(arguments: Namespace, order: Command) -> list[list[Row]]:
    updates = arguments.appliance.updates_per_step
    return padded(order, updates, arguments.global_batch_size, arguments.data_parallel_size)


def samples(parts: Sequence[Sequence[Row]]) -> list[list[Sample]]:
    """Slime's `rollout_id` is our episode, and its `reward` our advantage, which it is told to leave as it is."""
    rows = [row for part in parts for row in part]
    return [
        [
            Sample(
                index=index,
                rollout_id=row.episode,
                reward=row.advantage,
                tokens=row.tokens,
                response_length=len(row.loss_mask),
                loss_mask=row.loss_mask,
                rollout_log_probs=row.logprobs,
                status=Sample.Status.COMPLETED,
            )
        ]
        for index, row in enumerate(rows)
    ]


def log_nothing(*_rollout: object) -> bool:
    """Slime's figures of a rollout would count the padding, and take advantages for rewards."""
    return True


def prepare_rank(arguments: Namespace) -> None:
    """Slime has no hook after an update, but each figure passes through one function."""
    log = logging_utils.log

    def recording(given: Namespace, figures: dict[str, Any], step_key: str) -> None:
        on_driver(arguments, partial(metrics.record, Path(arguments.appliance.sockets), metrics.numbers(figures)))
        log(given, figures, step_key)

    logging_utils.log = recording
    if bound := arguments.appliance.dual_clip:
        # Imported late: the other processes that load this file need no Megatron.
        from slime.backends.megatron_utils import loss

        # Slime's loss has the dual clip, but v0.3.1 never hands it the bound.
        loss.compute_policy_loss = partial(loss.compute_policy_loss, eps_clip_c=bound)


def follow_the_recipe(arguments: Namespace, step: int, _update: int, _model: Any, optimizer: Any, rates: Any) -> None:
    """A checkpoint brings back its own learning rate and betas, and Megatron's schedule would count samples."""
    rate = arguments.lr * arguments.appliance.schedule.share(step)
    for group in optimizer.param_groups:
        group.update(max_lr=rate, betas=(arguments.adam_beta1, arguments.adam_beta2))
    rates.step(increment=0)


class NoPrompts:
    """Tasks are the supervisor's. Slime's own source would load the tokenizer and the model's processor."""

    def __init__(self, _arguments: Namespace) -> None:
        pass
