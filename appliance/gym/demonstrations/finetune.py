"""`gym sft` and `gym dpo`: tokenizes the examples, and trains on them in a process of its own."""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import orjson

from appliance.errors import InfraError
from appliance.evaluation.target import files_digest
from appliance.gateway.tokens.template import ChatTemplate
from appliance.gym.demonstrations.examples import ExampleReader
from appliance.machine.detect import this_machine
from appliance.machine.gpu_locks import lock_gpus
from appliance.recipe.schema import ModelConfig
from appliance.sandbox.scratch import scratch_folder
from appliance.store.resumable import ResumableFolder
from appliance.trainers.embedded.environment import finetune_python, worker_variables
from appliance.trainers.export import check_output_folder
from appliance.trainers.finetune.job import NOTE_PREFIX, STEP_PREFIX, FinetuneJob, Method
from appliance.trainers.model.config import HubConfig
from appliance.trainers.model.download import model_folder
from appliance.trainers.model.positions import positions_of
from appliance.utils.commands import CommandFailed, run_command
from appliance.utils.files import new_folder, remove_tree
from appliance.utils.paths import home
from appliance.utils.progress import Progress

_MAX_SECONDS = 30 * 86400


@dataclass(frozen=True)
class FinetuneSummary:
    """The result of a fine-tune, as `gym sft --json` and `gym dpo --json` print it."""

    model: str
    examples: int
    trained_tokens: int
    left_out: dict[str, int]
    losses: list[float]
    """The loss of each optimizer step."""


class _ExamplesFile:
    """The file of tokenized rows that the training process reads, with their counts and their digest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows = 0
        self.trained_tokens = 0
        self._hash = hashlib.sha256()

    def write(self, reader: ExampleReader, data: Path, pairs: bool, progress: Progress) -> None:
        with self.path.open("wb") as file:
            for examples in reader.read(data, pairs):
                progress(f"Reading {data}")
                line = orjson.dumps({"examples": examples}) + b"\n"
                file.write(line)
                self._hash.update(line)
                self.rows += 1
                self.trained_tokens += sum(sum(example["mask"]) for example in examples)

    def work_folder(self, weights: Path, method: Method) -> Path:
        """Return the folder for checkpoints. The same examples, weights and settings find it again, and resume."""
        key = self._hash.copy()
        key.update(repr((files_digest(weights.iterdir()), method)).encode())
        return home() / "finetunes" / key.hexdigest()[:16]


def finetune(
    data: Path, model: ModelConfig, method: Method, out: Path, progress: Progress, tell: Callable[[str], None]
) -> FinetuneSummary:
    """Train `model` on the rows of `data`, and write the result to the new folder `out`."""
    out = out.resolve()
    check_output_folder(out)
    reader = _example_reader(model, progress)
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        examples = _ExamplesFile(scratch / "examples.jsonl")
        examples.write(reader, data, pairs=method.name == "dpo", progress=progress)
        tell(f"Training {model.name} on {examples.rows} rows, with {examples.trained_tokens} tokens to learn.")
        for reason, count in reader.left_out.items():
            tell(f"Note: rows that are left out as {reason}: {count}.")

        weights = model_folder(model, progress)
        machine = this_machine()
        cuda = bool(machine.gpus)
        python = finetune_python(cuda, progress)
        work = examples.work_folder(weights, method)
        stack.enter_context(ResumableFolder(work, "The same fine-tuning").claim(wait_seconds=1))
        gpus = list(machine.by_index)[:1]
        stack.enter_context(lock_gpus(gpus, f"gym {method.name}"))
        variables = _training_variables(machine.cpus, scratch, use_gpu=bool(gpus))
        with new_folder(out) as partial:
            job = FinetuneJob(
                method, model=str(weights), examples=str(examples.path), work=str(work), out=str(partial), cuda=cuda
            )
            job_file = scratch / "job.json"
            job_file.write_text(json.dumps(asdict(job)))
            _run_training([python, "-P", "-m", "appliance.trainers.finetune", job_file], variables, tell)
            check_output_folder(out)
        losses = json.loads((work / "losses.json").read_text())
        remove_tree(work)
    return FinetuneSummary(
        model=str(out),
        examples=examples.rows,
        trained_tokens=examples.trained_tokens,
        left_out=dict(reader.left_out),
        losses=losses,
    )


def _example_reader(model: ModelConfig, progress: Progress) -> ExampleReader:
    """Return a reader with the model's chat template, which keeps no row that is longer than the model's positions."""
    folder = model_folder(model, progress, weights=False)
    positions = positions_of(HubConfig.read(folder))
    context = min(model.context, positions or model.context)
    return ExampleReader(ChatTemplate(folder, model.tool_format, model.thinking), context)


def _training_variables(cpus: int, scratch: Path, use_gpu: bool) -> dict[str, str]:
    """Return the environment of the training process, which sees at most the first GPU."""
    variables = worker_variables(cpus, cuda=use_gpu) | {"HF_DATASETS_CACHE": str(scratch / "datasets")}
    first_gpu = variables.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables["CUDA_VISIBLE_DEVICES"] = first_gpu if use_gpu else ""
    return variables


def _run_training(command: list[str | Path], variables: dict[str, str], tell: Callable[[str], None]) -> None:
    last_line = ""

    def report(line: str) -> None:
        nonlocal last_line
        if line.startswith((STEP_PREFIX, NOTE_PREFIX)) and line != last_line:
            last_line = line
            tell(line)

    try:
        run_command("The training", command, seconds=_MAX_SECONDS, env=variables, report=report)
    except CommandFailed as error:
        raise InfraError(
            error.cause,
            "If memory ran out, lower model.context or --lora-rank. The same command goes on from the last checkpoint.",
        ) from error
