"""`gym sft` and `gym dpo`: prepares the examples, and trains on them in a process of its own."""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import orjson

from appliance.errors import InfraError
from appliance.evaluation.target import files_digest
from appliance.gateway.tokens.template import ChatTemplate
from appliance.gym.demonstrations.examples import Examples
from appliance.machine.detect import this_machine
from appliance.machine.gpu_locks import lock_gpus
from appliance.recipe.schema import ModelConfig
from appliance.sandbox.scratch import scratch_folder
from appliance.store.resumable import ResumableFolder
from appliance.trainers.embedded.environment import finetune_python, worker_variables
from appliance.trainers.export import refuse_taken
from appliance.trainers.finetune.job import NOTE, STEP, Job, Method
from appliance.trainers.model.config import HubConfig
from appliance.trainers.model.download import model_folder
from appliance.trainers.model.positions import positions_of
from appliance.utils.commands import CommandFailed, run_command
from appliance.utils.files import new_folder, remove_tree
from appliance.utils.paths import home
from appliance.utils.progress import Progress

_SECONDS = 30 * 86400


@dataclass(frozen=True)
class Tuned:
    model: str
    examples: int
    trained_tokens: int
    left_out: dict[str, int]
    losses: list[float]
    """One for each optimizer step."""


def finetune(
    data: Path, model: ModelConfig, method: Method, out: Path, progress: Progress, tell: Callable[[str], None]
) -> Tuned:
    refuse_taken(out := out.resolve())
    described = model_folder(model, progress, weights=False)
    context = min(model.context, positions_of(HubConfig.read(described)) or model.context)
    reader = Examples(ChatTemplate(described, model.tool_format, model.thinking), context)
    with ExitStack() as stack:
        scratch, key, count, trained = stack.enter_context(scratch_folder()), hashlib.sha256(), 0, 0
        with (scratch / "examples.jsonl").open("wb") as file:
            for examples in reader.read(data, method.name == "dpo"):
                progress(f"Reading {data}")
                file.write(line := orjson.dumps({"examples": examples}) + b"\n")
                key.update(line)
                count, trained = count + 1, trained + sum(sum(each["mask"]) for each in examples)
        tell(f"Training {model.name} on {count} rows, with {trained} tokens to learn.")
        for reason, number in reader.left_out.items():
            tell(f"Note: rows that are left out as {reason}: {number}.")
        weights, machine = model_folder(model, progress), this_machine()
        python = finetune_python(cuda := bool(machine.gpus), progress)
        # The same data and settings find the same folder, and go on from its last checkpoint.
        key.update(repr((files_digest(weights.iterdir()), method)).encode())
        work = home() / "finetunes" / key.hexdigest()[:16]
        stack.enter_context(ResumableFolder(work, "The same fine-tuning").claim(wait_seconds=1))
        stack.enter_context(lock_gpus(gpus := list(machine.by_index)[:1], f"gym {method.name}"))
        job = Job(method, str(weights), str(scratch / "examples.jsonl"), str(work), "", cuda)
        variables = worker_variables(machine.cpus) | {"HF_DATASETS_CACHE": str(scratch / "datasets")}
        variables["CUDA_VISIBLE_DEVICES"] = variables.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if gpus else ""
        with new_folder(out) as partial:
            (scratch / "job.json").write_text(json.dumps(asdict(replace(job, out=str(partial)))))
            _train([python, "-P", "-m", "appliance.trainers.finetune", scratch / "job.json"], variables, tell)
            refuse_taken(out)
        losses = json.loads((work / "losses.json").read_text())
        remove_tree(work)
    return Tuned(str(out), count, trained, dict(reader.left_out), losses)


def _train(command: list[str | Path], variables: dict[str, str], tell: Callable[[str], None]) -> None:
    said = ""

    def report(line: str) -> None:
        nonlocal said
        if line.startswith((STEP, NOTE)) and line != said:
            tell(said := line)

    try:
        run_command("The training", command, seconds=_SECONDS, env=variables, report=report)
    except CommandFailed as error:
        fix = (
            "If memory ran out, lower model.context or --lora-rank. The same command goes on from the last checkpoint."
        )
        raise InfraError(error.cause, fix) from error
