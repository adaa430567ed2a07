"""`gym collect`, `gym sft`, `gym dpo` and `gym skill`."""

import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.evaluate import Best, Step, percentages
from appliance.cli.output import AsJson, progress_lines, say, show, show_json
from appliance.cli.resumable import Endpoint, EndpointModel, need_extra, resumably, secret, stoppable
from appliance.errors import UserError

if TYPE_CHECKING:
    from appliance.gym.skills.job import Skill
    from appliance.trainers.finetune.job import Method

Words = Annotated[
    list[str] | None, typer.Argument(metavar="RECIPE|RUN KEY=VALUE", help="Where the tasks and the agent come from.")
]
Data = Annotated[Path, typer.Argument(help="A JSON Lines, JSON or Parquet file.")]
ModelWords = Annotated[
    list[str] | None, typer.Argument(metavar="RECIPE model.KEY=VALUE", help="Where the model to train comes from.")
]
ModelOut = Annotated[Path, typer.Option("--out", metavar="FOLDER", help="A new folder for the trained model.")]
Epochs = Annotated[float, typer.Option(min=0.001, max=10_000, metavar="N", help="Passes over the data.")]
Rate = Annotated[float | None, typer.Option(min=0, max=1, metavar="RATE", help="Default: by method and --lora-rank.")]
BatchSize = Annotated[int, typer.Option(min=1, max=65536, metavar="N", help="Rows in one optimizer step.")]
Rank = Annotated[int, typer.Option(min=0, max=1024, metavar="N", help="0 trains every weight.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N")]

_REFLECTION_KEY = "APPLIANCE_REFLECTION_KEY"


def collect(
    out: Annotated[Path, typer.Option(metavar="FILE", help="For the solved episodes. The pairs go beside it.")],
    words: Words = None,
    samples: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="Episodes of a task. Default: 4; --gold: 1."),
    ] = None,
    gold: Annotated[bool, typer.Option("--gold", help="Play each task's gold patch. No model is asked.")] = False,
    step: Step = None,
    best: Best = False,
    endpoint: Endpoint = None,
    model: EndpointModel = None,
    as_json: AsJson = False,
) -> None:
    """Play the training tasks with a model, an endpoint or their gold patches, and write the solved ones as JSONL."""
    from appliance.cli.recipes import split_words
    from appliance.evaluation.evaluator import Evaluation
    from appliance.evaluation.options import EvalOptions
    from appliance.gateway.clients.openai import KEY_VARIABLE
    from appliance.gym.demonstrations.collect import refuse_foreign, write_demonstrations
    from appliance.gym.demonstrations.expert.policy import gold_target
    from appliance.gym.demonstrations.selection import demonstrable_tasks
    from appliance.utils.paths import home

    key, progress, (name, settings) = secret(KEY_VARIABLE), progress_lines(), split_words(words or [])
    if wrong := next((word for word in settings if word.startswith("eval.") and "temperature" not in word), None):
        raise UserError(f"{wrong} is not taken here.", "Choose with tasks.limit and --samples.")
    if gold and (step is not None or best or endpoint is not None or model):
        raise UserError("--gold asks no model.", "Leave out --step, --best, --endpoint and --model.")
    samples = samples or (1 if gold else 4)
    choice = EvalOptions(name, [*settings, f"eval.samples={samples}"], step, best, endpoint, model, training_tasks=True)
    recipe, run = choice.recipe_and_run()
    refuse_foreign(out := out.absolute(), place := home() / "collections")
    subject = gold_target(recipe, progress) if gold else choice.subject(recipe, run, progress)
    tasks, notes = demonstrable_tasks(recipe, gold)
    evaluation = Evaluation(recipe, subject, tasks, progress, say, key, place)
    found = write_demonstrations(resumably(evaluation.run(None, notes)), out)
    if as_json:
        show_json(found)
    else:
        show(f"Solved {found.solved} of {found.episodes} episodes. `appliance episodes {found.folder}` shows them.")
        show(f"{found.demonstrations} different demonstrations, for `appliance gym sft`, are in {found.file}")
        if not gold:
            show(f"{found.pairs} pairs, for `appliance gym dpo`, are in {found.pairs_file}")
        for note in [
            *found.notes,
            *[f"{found.unscored} got no score. The same command tries them again."] * bool(found.unscored),
        ]:
            show(f"Note: {note}")
    if not found.demonstrations and not gold:
        say("Nothing was solved. Use a stronger model, more --samples, or a larger budget for the agent.")
    raise typer.Exit(1 if found.unscored or not found.demonstrations else 0)


def sft(
    data: Data,
    out: ModelOut,
    words: ModelWords = None,
    epochs: Epochs = 2,
    lr: Rate = None,
    batch_size: BatchSize = 8,
    lora_rank: Rank = 16,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model on the replies in chat, ShareGPT or Alpaca rows."""
    from appliance.trainers.finetune.job import Method

    rate = (3e-4 if lora_rank else 1e-5) if lr is None else lr
    _finetune(data, words or [], Method("sft", epochs, rate, batch_size, lora_rank, seed), out, as_json)


def dpo(
    data: Data,
    out: ModelOut,
    words: ModelWords = None,
    epochs: Epochs = 1,
    lr: Rate = None,
    batch_size: BatchSize = 8,
    lora_rank: Rank = 16,
    beta: Annotated[float, typer.Option(min=0.0001, max=100, metavar="N", help="How near to stay to the start.")] = 0.1,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Train a model to prefer the chosen conversation of each pair to the rejected one."""
    from appliance.trainers.finetune.job import Method

    rate = (5e-5 if lora_rank else 1e-6) if lr is None else lr
    _finetune(data, words or [], Method("dpo", epochs, rate, batch_size, lora_rank, seed, beta), out, as_json)


def _finetune(data: Path, words: list[str], method: "Method", out: Path, as_json: bool) -> None:
    from appliance.cli.recipes import chosen_recipe, split_words
    from appliance.gym.demonstrations.finetune import finetune
    from appliance.machine.detect import this_machine
    from appliance.trainers.model.download import check_model_name

    if wrong := next((word for word in split_words(words)[1] if not word.startswith("model.")), None):
        raise UserError(f"{wrong} is not taken here.", "Give only model keys. `--help` lists the options.")
    if not all(map(math.isfinite, (method.epochs, method.lr, method.beta))):
        raise UserError("--epochs, --lr and --beta take numbers.", "Give a finite one.")
    name, recipe = chosen_recipe(words, this_machine())
    check_model_name(recipe.model)
    with stoppable():
        tuned = finetune(data, recipe.model, method, out, progress_lines(), say)
    if as_json:
        return show_json(tuned)
    kept = [word for word in split_words(words)[1] if not word.startswith(("model.name=", "model.revision="))]
    kept += ["model.revision="] * bool(recipe.model.revision)
    kept += ["warm_start.demonstrations=0"] * bool(recipe.warm_start.demonstrations)
    show(f"The model is in {tuned.model}")
    return show(f"Go on with GRPO: `appliance up {shlex.join([name, *kept, f'model.name={tuned.model}'])}`")


def skill(
    endpoint: Endpoint,
    model: EndpointModel,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For SKILL.md. Its name is the skill's.")],
    words: Words = None,
    budget: Annotated[int, typer.Option(min=1, metavar="N", help="Episodes that the search may play.")] = 300,
    validation: Annotated[int, typer.Option(min=1, metavar="N", help="Training tasks that rank the skills.")] = 20,
    reflection_model: Annotated[str, typer.Option(metavar="NAME", help="Writes the skills. Default: --model.")] = "",
    reflection_endpoint: Annotated[
        str, typer.Option(metavar="URL", help=f"Default: --endpoint. Key: {_REFLECTION_KEY}.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Search for a skill file that makes an endpoint's model solve more tasks. The same command again goes on."""
    need_extra("skills")
    from appliance.cli.recipes import split_words
    from appliance.evaluation.options import EvalOptions
    from appliance.gateway.clients.openai import KEY_VARIABLE, base_url
    from appliance.gym.skills.job import SkillJob
    from appliance.gym.skills.search import Reflector

    key, other_key, progress = secret(KEY_VARIABLE), secret(_REFLECTION_KEY), progress_lines()
    choice = EvalOptions(*split_words(words or []), endpoint=endpoint, model=model, training_tasks=True)
    recipe, run = choice.recipe_and_run()
    subject = choice.subject(recipe, run, progress)
    url = base_url(reflection_endpoint) if reflection_endpoint else subject.url
    # A key goes only to the address that it was given for.
    reflector = Reflector(url, reflection_model or subject.label, other_key or (key if url == subject.url else ""))
    with stoppable():
        found = SkillJob(recipe, subject, key, reflector, resumably, progress, say).run(
            out.absolute(), budget, validation
        )
    (show_json if as_json else _show_skill)(found)


def _show_skill(found: "Skill") -> None:
    show(f"The search played {found.episodes} episodes, and reflected on them {found.reflections} times.")
    if not (held_out := found.held_out):
        why = "None did better than the start. Raise --budget, or give a stronger --reflection-model."
        return show(
            f"Nothing is written. {why if found.reflections else 'The agent solved every task that it was given.'}"
        )
    for label, side in (("Without the skill", held_out.a), ("With the skill", held_out.b)):
        assert side.pass_at_1
        show("{}: {} of held-out episodes solved ({}).".format(label, *percentages(side.pass_at_1)))
    gain = held_out.difference
    show(
        f"The difference is {100 * gain.value:+.1f} points, with a 95% interval of {100 * gain.low:+.1f} to "
        f"{100 * gain.high:+.1f}, over {gain.tasks} tasks. The verdict is: {held_out.verdict}."
    )
    return show(f"The skill is in {found.file}. Give it to a recipe as agent.skill.")
