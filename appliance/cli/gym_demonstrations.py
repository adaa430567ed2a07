"""The `gym collect`, `gym sft` and `gym dpo` commands, which gather demonstrations and fine-tune a model on them."""

import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.options import AsJson, BestCheckpoint, CheckpointStep, Endpoint, EndpointModel, RecipeOrRunWords
from appliance.cli.output import progress_printer, say, show, show_json
from appliance.cli.resumable import interruptible, pop_secret, run_interruptibly
from appliance.errors import UserError

if TYPE_CHECKING:
    from appliance.trainers.finetune.job import Method

DataFile = Annotated[Path, typer.Argument(help="A JSON Lines, JSON or Parquet file.")]
ModelWords = Annotated[
    list[str] | None, typer.Argument(metavar="RECIPE model.KEY=VALUE", help="Where the model to train comes from.")
]
ModelOut = Annotated[Path, typer.Option("--out", metavar="FOLDER", help="A new folder for the trained model.")]
Epochs = Annotated[float, typer.Option(min=0.001, max=10_000, metavar="N", help="Passes over the data.")]
LearningRate = Annotated[
    float | None, typer.Option(min=0, max=1, metavar="RATE", help="Default: by method and --lora-rank.")
]
BatchSize = Annotated[int, typer.Option(min=1, max=65536, metavar="N", help="Rows in one optimizer step.")]
LoraRank = Annotated[int, typer.Option(min=0, max=1024, metavar="N", help="0 trains every weight.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N")]


def collect(
    out: Annotated[Path, typer.Option(metavar="FILE", help="For the solved episodes. The pairs go beside it.")],
    words: RecipeOrRunWords = None,
    samples: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="Episodes of a task. Default: 4; --gold: 1."),
    ] = None,
    gold: Annotated[bool, typer.Option("--gold", help="Play each task's gold patch. No model is asked.")] = False,
    step: CheckpointStep = None,
    best: BestCheckpoint = False,
    endpoint: Endpoint = None,
    model: EndpointModel = None,
    as_json: AsJson = False,
) -> None:
    """Play the training tasks with a model, an endpoint or their gold patches, and write the solved ones as JSONL."""
    from appliance.cli.recipes import split_words
    from appliance.evaluation.evaluator import Evaluation
    from appliance.evaluation.options import EvalOptions
    from appliance.gateway.clients.openai import KEY_VARIABLE
    from appliance.gym.demonstrations.collect import check_out_file, write_demonstrations
    from appliance.gym.demonstrations.expert.policy import gold_target
    from appliance.gym.demonstrations.selection import demonstrable_tasks
    from appliance.utils.paths import home

    key = pop_secret(KEY_VARIABLE)
    progress = progress_printer()
    source, settings = split_words(words or [])
    for word in settings:
        if word.startswith("eval.") and "temperature" not in word:
            raise UserError(f"This command does not take {word}.", "Choose with tasks.limit and --samples.")
    if gold and (step is not None or best or endpoint is not None or model):
        raise UserError("--gold uses no model.", "Leave out --step, --best, --endpoint and --model.")
    if samples is None:
        samples = 1 if gold else 4
    settings = [*settings, f"eval.samples={samples}"]
    options = EvalOptions(source, settings, step=step, best=best, endpoint=endpoint, model=model, training_tasks=True)
    recipe, run = options.recipe_and_run()
    out = out.absolute()
    collections = home() / "collections"
    check_out_file(out, collections)
    target = gold_target(recipe, progress) if gold else options.target(recipe, run, progress)
    tasks, notes = demonstrable_tasks(recipe, gold)
    evaluation = Evaluation(recipe, target, tasks, progress, say, key=key, transcripts_in=collections)
    result = write_demonstrations(run_interruptibly(evaluation.run(None, notes)), out)
    if as_json:
        show_json(result)
    else:
        show(f"Solved {result.solved} of {result.episodes} episodes. `appliance episodes {result.folder}` shows them.")
        show(f"{result.demonstrations} different demonstrations, for `appliance gym sft`, are in {result.file}")
        if not gold:
            show(f"{result.pairs} pairs, for `appliance gym dpo`, are in {result.pairs_file}")
        for note in result.notes:
            show(f"Note: {note}")
        if result.unscored:
            show(f"Note: {result.unscored} episodes got no score. The same command tries them again.")
    if not result.demonstrations and not gold:
        say("Nothing was solved. Use a stronger model, more --samples, or a larger budget for the agent.")
    raise typer.Exit(1 if result.unscored or not result.demonstrations else 0)


def sft(
    data: DataFile,
    out: ModelOut,
    words: ModelWords = None,
    epochs: Epochs = 2,
    lr: LearningRate = None,
    batch_size: BatchSize = 8,
    lora_rank: LoraRank = 16,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model on the replies in chat, ShareGPT or Alpaca rows."""
    from appliance.trainers.finetune.job import Method

    if lr is None:
        lr = 3e-4 if lora_rank else 1e-5
    method = Method("sft", epochs=epochs, lr=lr, batch_size=batch_size, lora_rank=lora_rank, seed=seed)
    _finetune(data, words or [], method, out, as_json)


def dpo(
    data: DataFile,
    out: ModelOut,
    words: ModelWords = None,
    epochs: Epochs = 1,
    lr: LearningRate = None,
    batch_size: BatchSize = 8,
    lora_rank: LoraRank = 16,
    beta: Annotated[float, typer.Option(min=0.0001, max=100, metavar="N", help="How near to stay to the start.")] = 0.1,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Train a model to prefer the chosen conversation of each pair to the rejected one."""
    from appliance.trainers.finetune.job import Method

    if lr is None:
        lr = 5e-5 if lora_rank else 1e-6
    method = Method("dpo", epochs=epochs, lr=lr, batch_size=batch_size, lora_rank=lora_rank, seed=seed, beta=beta)
    _finetune(data, words or [], method, out, as_json)


def _finetune(data: Path, words: list[str], method: "Method", out: Path, as_json: bool) -> None:
    from appliance.cli.recipes import choose_recipe, split_words
    from appliance.gym.demonstrations.finetune import finetune
    from appliance.machine.detect import this_machine
    from appliance.trainers.model.download import check_model_name

    _, settings = split_words(words)
    for word in settings:
        if not word.startswith("model."):
            raise UserError(f"This command does not take {word}.", "Give only model keys. `--help` lists the options.")
    if not all(map(math.isfinite, (method.epochs, method.lr, method.beta))):
        raise UserError("--epochs, --lr or --beta is not a finite number.", "Give a finite one.")
    recipe_name, recipe = choose_recipe(words, this_machine())
    check_model_name(recipe.model)
    with interruptible():
        result = finetune(data, recipe.model, method, out, progress_printer(), say)
    if as_json:
        show_json(result)
        return
    # The command that trains the new model further drops what belongs to the old one: its revision and warm start.
    up_words = [recipe_name]
    up_words += [word for word in settings if not word.startswith(("model.name=", "model.revision="))]
    if recipe.model.revision:
        up_words.append("model.revision=")
    if recipe.warm_start.demonstrations:
        up_words.append("warm_start.demonstrations=0")
    up_words.append(f"model.name={result.model}")
    show(f"The model is in {result.model}")
    show(f"Go on with GRPO: `appliance up {shlex.join(up_words)}`")
