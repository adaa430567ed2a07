"""`python -m appliance.gym.demonstrations.warm_start RUN_FOLDER STEP`: one step of a run's warm start, for its supervisor.

The steps are those of `gym collect --gold`, `eval` and `gym sft`. Each line of output is shown as progress.
"""

import asyncio
import json
import signal
import sys
from dataclasses import asdict, replace
from pathlib import Path

from appliance.errors import ApplianceError, InfraError, UserError
from appliance.evaluation.evaluator import Evaluation
from appliance.evaluation.results import EvalResult
from appliance.evaluation.target import model_target
from appliance.gateway.messages import Json
from appliance.gym.demonstrations.collect import write_demonstrations
from appliance.gym.demonstrations.expert.policy import gold_target
from appliance.gym.demonstrations.finetune import finetune
from appliance.gym.demonstrations.selection import demonstrable_tasks, varied
from appliance.recipe.loading import load_recipe
from appliance.recipe.schema import Recipe
from appliance.store.folder import RunFolder
from appliance.store.views import ColdEvalView
from appliance.store.warm_start import WarmStartFolder
from appliance.tasks.selection import limited
from appliance.tasks.splits import task_sets
from appliance.trainers.finetune.job import Method
from appliance.utils.files import write_atomically

_MOST_SAMPLES = 1024


def _demonstrate(recipe: Recipe, folder: WarmStartFolder) -> Json:
    count = recipe.warm_start.demonstrations
    tasks, notes = demonstrable_tasks(recipe, gold=True)
    tasks = varied(tasks, count, recipe.train.seed)
    recipe = _with_samples(recipe, min(round(count / len(tasks)), _MOST_SAMPLES))
    evaluation = Evaluation(recipe, gold_target(recipe, _say), tasks, _say, _say, transcripts_in=folder.path)
    result = _played(evaluation, notes)
    collected = write_demonstrations(result, folder.demonstrations)
    reasons = [*result.errors.values(), *result.set_aside.values()][:1]
    notes = [*notes, *(note for note in collected.notes if note not in result.notes)]
    if not collected.demonstrations:
        kind = InfraError if result.errors else UserError
        raise kind(
            " ".join([f"None of {len(tasks)} tasks could be demonstrated.", *notes, *reasons]),
            "Raise the limit that this names, or correct the tasks. "
            f"`appliance episodes {result.folder}` shows the attempts.",
        )
    if reasons:
        missed = len(result.errors) + len(result.set_aside)
        notes.append(f"{missed} of the warm start's {len(tasks)} tasks were not played. One cause: {reasons[0]}")
    return {"demonstrations": collected.demonstrations, "notes": notes}


def _evaluate_cold(recipe: Recipe, folder: WarmStartFolder) -> Json:
    """One episode for each task, since a model that needs a warm start solves next to none."""
    if not (tasks := limited(task_sets(recipe).held_out, recipe.warm_start.cold_tasks)):
        return {"notes": []}
    # The label names the evaluation, which no other run may share.
    subject = replace(model_target(recipe.model, _say), label=f"{folder.path.parent.name}-cold")
    evaluation = Evaluation(_with_samples(recipe, 1), subject, tasks, _say, _say)
    result = _played(evaluation, [])
    return {"score": asdict(ColdEvalView(result.solved, result.episodes, result.name)), "notes": []}


def _finetune(recipe: Recipe, folder: WarmStartFolder) -> Json:
    settings = recipe.warm_start
    method = Method("sft", settings.epochs, settings.lr, settings.batch_size, settings.lora_rank, recipe.train.seed)
    tuned = finetune(folder.demonstrations, recipe.model, method, folder.model, _say, _say)
    notes = [f"{count} demonstrations were left out as {why}." for why, count in tuned.left_out.items()]
    return {"losses": tuned.losses, "notes": notes}


def _with_samples(recipe: Recipe, samples: int) -> Recipe:
    return recipe.model_copy(update={"eval": recipe.eval.model_copy(update={"samples": samples})})


def _played(evaluation: Evaluation, notes: list[str]) -> EvalResult:
    async def until_stopped() -> EvalResult:
        playing = asyncio.ensure_future(evaluation.run(None, notes))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, playing.cancel)
        return await playing

    return asyncio.run(until_stopped())


def _say(detail: str, done: int = 0, total: int = 0) -> None:
    print(f"{detail} ({done / total:.0%})" if total else detail, flush=True)


def main(run: RunFolder, step: str) -> int:
    folder = WarmStartFolder(run)
    work = {"demonstrate": _demonstrate, "cold": _evaluate_cold, "finetune": _finetune}[step]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        write_atomically(folder.result(step), json.dumps(work(load_recipe(str(run.recipe)), folder)))
    except ApplianceError as error:
        described = {"by_user": isinstance(error, UserError), "cause": error.cause, "fix": error.fix}
        write_atomically(folder.error, json.dumps(described))
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(RunFolder(Path(sys.argv[1])), sys.argv[2]))
