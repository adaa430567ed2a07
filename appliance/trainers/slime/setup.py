"""The set-up steps that only Slime needs. Each blocks, and is run in a thread."""

import logging
from collections.abc import Sequence
from pathlib import Path

from appliance.errors import UserError
from appliance.trainers.slime.backend import SlimePlan
from appliance.trainers.slime.convert import converted_folder
from appliance.trainers.slime.plan.flags import slime_flags
from appliance.trainers.slime.stack.preflight import preflight
from appliance.trainers.slime.stack.preinstalled import Preinstalled, isolation
from appliance.trainers.slime.worker.parser import FIX, REFUSED
from appliance.utils.commands import CommandFailed
from appliance.utils.paths import home
from appliance.utils.progress import Progress

_log = logging.getLogger(__name__)
_PARSE_SECONDS = 900


def check_machine(plan: SlimePlan, run: Path, images: Sequence[str], images_disk: tuple[Path, float]) -> list[str]:
    """Returns notes. What is on disk already needs no room."""
    shape, kept = plan.shape, len(list(run.glob("checkpoints/step-*")))
    # A new checkpoint is complete before the oldest goes.
    more = max(1, plan.recipe.train.keep_checkpoints + 1 - kept)
    disk = {"checkpoints": (run, more * plan.layout.checkpoint_gib), "the export": (run, 2 * shape.weights_gib)}
    if not any(plan.config.glob("*.safetensors")):
        disk["the model"] = (plan.config, shape.weights_gib)
    if not converted_folder(plan.config, shape.flags, plan.stack).exists():
        disk["the converted model"] = (home(), shape.weights_gib)
    memory, rough = plan.layout.host_memory_gib, {"task images": images_disk}
    if plan.recipe.eval.enabled and 0 < plan.recipe.eval.every < plan.recipe.train.steps:
        rough["the best checkpoint"] = (run, plan.layout.checkpoint_gib)
    notes = preflight(
        plan.stack, plan.machine, plan.gpus, host_memory_gib=memory, disk=disk, images=images, rough=rough
    )
    unsized = [f"The registry does not say how large the {len(images)} task images are, so they are not counted."]
    return notes + (unsized if images and not images_disk[1] else [])


def verify_stack(plan: SlimePlan, progress: Progress) -> list[str]:
    found = plan.stack.verify(plan.gpus, progress)
    _log.info("The stack:\n  %s", "\n  ".join(found))
    return found


def check_flags(plan: SlimePlan, run: Path, progress: Progress) -> None:
    """Before the weights are downloaded, so the model's folder stands in for the converted one."""
    flags = slime_flags(plan.recipe, plan.shape, plan.layout, plan.config, plan.config, run)
    try:
        plan.stack.run(
            "Slime's parser",
            ["-m", "appliance.trainers.slime.worker.parser", *flags],
            gpus=plan.gpus,
            readable=[plan.config],
            seconds=_PARSE_SECONDS,
            progress=progress,
        )
    except CommandFailed as error:
        if REFUSED not in error.cause:
            raise
        raise UserError(error.cause.rpartition(REFUSED)[2].partition("\n")[0], FIX) from error


def refuse_open_network(plan: SlimePlan) -> None:
    """After the sandbox's set-up, which may have installed bubblewrap."""
    if isinstance(plan.stack.way, Preinstalled) and not (plan.recipe.cluster.private_network or isolation()):
        raise UserError(
            "Bubblewrap does not start here, so Slime would open ports that ask for no secret on this machine's "
            "network, and whoever reaches them can run code here.",
            "Set slime.stack to a container tool. Or keep everyone else out with a firewall, and then set "
            "cluster.private_network = true.",
        )
