"""Which trainer `plan` chooses, and the command that it gives Slime."""

import json

import pytest

from appliance.errors import UserError
from appliance.planning import make_plan
from appliance.recipe.loading import dump_recipe, load_recipe
from appliance.store.folder import run_folder
from appliance.supervisor.setup import setup_titles
from appliance.trainers.registry import choose_backend
from appliance.trainers.slime.plan.flags import check_own_flags
from appliance.trainers.slime.worker.checkpoints import CheckpointFolder, SlimeCheckpoint
from tests.support.commands import appliance, as_json
from tests.trainers.slime.plan.published import GPUS, box, config_folder
from tests.trainers.slime.worker.test_checkpoints import megatron


@pytest.fixture
def minimal_recipe(tmp_path):
    model = config_folder(tmp_path, "Qwen3-4B")
    (path := tmp_path / "plain.toml").write_text(f'model.name = "{model}"\ntasks.source = "starter"\n')
    return lambda settings="": load_recipe(str(path), settings.split())


def adopt(recipe, machine, earlier=None):
    """The recipe as the trainer that is chosen for it would run it."""
    return choose_backend(recipe, machine, earlier).adopt(recipe)


def with_gpus(count):
    return box(gpus=[GPUS["H100"]] * count)


@pytest.mark.slow
def test_eight_gpus_get_the_reference_recipe_from_its_config_alone(state, tmp_path):
    (machine := tmp_path / "box.json").write_text(json.dumps(box().model_dump()))
    words = ["plan", f"model.name={config_folder(tmp_path, 'Qwen/Qwen3.5-4B')}", "--machine", machine]
    plan = as_json(*words, "slime.flags=--sglang-mem-fraction-static 0.7")
    assert (plan["trainer"], plan["context"]) == ("slime", 65536)
    assert plan["gpus"] == {"train": [0, 1, 2, 3], "serve": [4, 5, 6, 7]}
    command = " ".join(plan["command"])
    for flags in ("--lr 1e-06", "--adam-beta2 0.98", "--global-batch-size 64", "--kl-loss-coef 0.001", "--tis-clip 2"):
        assert flags in command
    assert command.endswith("static 0.7") and not (state / "stack").exists()
    refused = appliance(*words, "gpus.train=8", "gpus.serve=4", check=False)
    assert refused.returncode == 2 and "12" in refused.stderr


@pytest.mark.parametrize(
    ("gpus", "settings", "slime"),
    [
        (0, "", False),
        (1, "", False),
        (2, "", True),
        (8, "train.lora_rank=0", True),
        (8, "gpus.train=2", True),
        (8, "train.lora_rank=8", False),
        (8, "train.lora_rank=8 gpus.train=2", False),
        (8, "train.quantize=nf4", False),
        (8, "engine.url=http://127.0.0.1:8000", False),
    ],
)
def test_the_machine_and_lora_decide_the_trainer(minimal_recipe, gpus, settings, slime):
    train = adopt(minimal_recipe(settings), with_gpus(gpus)).train
    assert (train.trainer == "slime") == slime and not (slime and train.lora_rank)


def test_a_model_that_slime_cannot_load_gets_the_embedded_trainer(minimal_recipe, tmp_path):
    model = f"model.name={config_folder(tmp_path, 'Qwen3-8B', model_type='mistral')} train.lora_rank=0"
    assert choose_backend(minimal_recipe(model), with_gpus(8)).name == "embedded"
    assert choose_backend(minimal_recipe(f"{model} slime.model_flags=--swiglu"), with_gpus(8)).name == "slime"


@pytest.mark.parametrize(
    ("name", "settings", "lr"),
    [
        ("swegym-qwen3.5-4b", "", 1e-6),
        ("swegym-qwen3.5-4b", "train.trainer=embedded", 1e-5),
        ("swegym-qwen3.5-4b", "train.trainer=auto train.lora_rank=32", 1e-5),
        ("swegym-qwen3.5-4b", "train.trainer=embedded train.lora_rank=0", 1e-6),
        ("swegym-qwen3.5-4b", "train.trainer=embedded train.lr=1e-6", 1e-6),
        ("swegym-qwen3-4b-qlora", "train.quantize=none train.lora_rank=0", 1e-6),
        ("single-gpu", "", 5e-5),
        ("single-gpu", "train.trainer=slime", 5e-6),
    ],
)
def test_our_learning_rate_follows_the_method_and_the_users_stays(state, tmp_path, name, settings, lr):
    words = [f"model.name={config_folder(tmp_path, 'Qwen3.5-4B')}", *settings.split()]
    plan = make_plan(load_recipe(name, words), box("H200", described=True))
    assert plan.recipe.train.lr == lr
    assert any("suits full weights" in note for note in plan.notes) == ("train.lr" in settings)


@pytest.mark.parametrize(("rank", "is_noted"), [(16, False), (0, True)])
def test_lora_layers_with_full_weights_are_noted(minimal_recipe, state, rank, is_noted):
    plan = make_plan(minimal_recipe(f"train.lora_rank={rank} train.lora_layers=1"), with_gpus(0))
    assert any("train.lora_layers has no effect" in note for note in plan.notes) == is_noted


def test_a_stored_run_keeps_its_learning_rate(minimal_recipe, state):
    full = minimal_recipe("train.lora_rank=0")
    assert make_plan(full, with_gpus(0)).recipe.train.lr == 1e-6
    (folder := run_folder("old")).create()
    folder.recipe.write_text(dump_recipe(full))
    for recipe in (full, load_recipe(str(folder.recipe))):
        assert make_plan(recipe, with_gpus(0), folder).recipe.train.lr == 1e-5


def test_a_run_keeps_its_trainer_on_a_larger_machine(minimal_recipe):
    earlier = minimal_recipe("train.lora_rank=0")
    assert adopt(earlier, with_gpus(8), earlier) == earlier


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("train.trainer=slime train.lora_rank=8", "train.lora_rank"),
        ("train.trainer=slime train.quantize=nf4", "train.quantize"),
        ("train.trainer=slime train.rslora=true", "train.rslora"),
        ("train.trainer=slime train.optimizer=adamw_8bit", "train.optimizer"),
        ("train.trainer=slime engine.url=http://127.0.0.1:8000", "engine.url"),
        ("train.trainer=embedded cluster.address=auto cluster.train_nodes=1 cluster.serve_nodes=1", "train_nodes"),
    ],
)
def test_a_setting_that_the_trainer_lacks_is_refused_by_name(minimal_recipe, settings, cause):
    with pytest.raises(UserError, match=cause):
        adopt(minimal_recipe(settings), with_gpus(8))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--lr=1", "train.lr"),
        ("--eps-clip-c", "not use it"),
        ("--load", "resumes"),
        ("--rollout-top-p", "depends"),
    ],
)
def test_flags_that_would_contradict_the_recipe_or_do_nothing_are_refused(minimal_recipe, flag, cause):
    with pytest.raises(UserError, match=cause):
        check_own_flags(minimal_recipe(f"slime.flags={flag}"))


def test_only_a_mixture_of_experts_gets_routing_replay(state, tmp_path):
    def command(name, *settings):
        model = config_folder(tmp_path, load_recipe(name).model.name)
        return make_plan(load_recipe(name, [f"model.name={model}", *settings]), box()).command(tmp_path)

    sparse = "swerebench-qwen3-30b-a3b"
    assert "--use-rollout-routing-replay" in command(sparse)
    assert "--use-rollout-routing-replay" not in command(sparse, "slime.routing_replay=false")
    assert "--use-rollout-routing-replay" not in command("swegym-qwen3.5-4b")
    with pytest.raises(UserError, match="ignores the experts"):
        command(sparse, "slime.flags=--moe-router-fusion")


@pytest.mark.parametrize("written", ["""'--a 1 --b "x y"'""", '["--a 1", "--b x y"]', '["--a", 1, "--b", "x y"]'])
def test_flags_are_read_as_people_write_them_and_survive_saving(tmp_path, written):
    (path := tmp_path / "mine.toml").write_text(f'extends = "starter"\nslime.flags = {written}\n')
    path.write_text(dump_recipe(load_recipe(str(path))))
    assert load_recipe(str(path)).slime.flags == ["--a", "1", "--b", "x y"]


def test_a_resumed_run_keeps_the_layout_of_its_checkpoint(state, tmp_path):
    layout = {"tensor_parallel": 4, "expert_parallel": 1, "optimizer_offload": False}
    CheckpointFolder(run_folder("r").path, 1).save(SlimeCheckpoint(1, 1, [], layout), megatron(run_folder("r").path, 1))
    words = [f"model.name={config_folder(tmp_path, 'Qwen/Qwen3.5-4B')}", "model.context=8000"]
    plans = (make_plan(load_recipe("swegym-qwen3.5-4b", words), box(), folder) for folder in (None, run_folder("r")))
    assert ["--tensor-model-parallel-size 4" in " ".join(plan.command(tmp_path)) for plan in plans] == [False, True]
    with pytest.raises(UserError, match=r"only with slime\.tensor_parallel = 4"):
        make_plan(load_recipe("swegym-qwen3.5-4b", [*words, "slime.tensor_parallel=2"]), box(), run_folder("r"))


def test_the_plan_says_where_sandboxes_run_and_what_is_billed(minimal_recipe):
    def plan_text(settings):
        plan = make_plan(minimal_recipe(settings), with_gpus(0))
        return " ".join([setup_titles(plan)["sandbox"], *plan.notes])

    assert not any(word in plan_text("") for word in ("Ray", "SWE-ReX", "Modal"))
    assert "through Ray" in plan_text("cluster.address=auto")
    both = plan_text("cluster.address=auto sandbox.swerex=modal:4")
    assert all(words in both for words in ("through SWE-ReX", "bills them", "no sandbox runs on Ray"))
