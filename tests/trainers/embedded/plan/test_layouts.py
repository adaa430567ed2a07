"""What the embedded trainer's worker is told, and what is refused."""

import re
import sys
from pathlib import Path

import pytest

from appliance.errors import UserError
from appliance.recipe.loading import dump_recipe, load_recipe
from appliance.store.folder import run_folder
from appliance.supervisor.setup import setup_titles
from appliance.trainers.argv import flags_in
from appliance.trainers.embedded.backend import EmbeddedBackend
from appliance.trainers.embedded.sglang_environment import PYTHON_VARIABLE
from appliance.trainers.rehearsal import Rehearsals
from appliance.utils.step_folders import step_name
from tests.trainers.embedded.plan.machines import gpus, plan
from tests.trainers.slime.plan.published import config_folder

CPU, RTX4090, H100 = gpus(0, 1), gpus(1, 23.6, "8.9"), gpus(1, 79.6)
FULL = "train.quantize=none train.lora_rank=0"
VLLM = "train.quantize=none engine.url=http://127.0.0.1:8000"


def settings_of(planned):
    return planned.worker_settings(Path("run"), Path("model"), Path("sockets"))


def flags_of(planned):
    return dict(flags_in(settings_of(planned).engine.flags))


def test_prefixes_are_not_shared_where_only_that_fits():
    assert settings_of(plan(gpus(1, 20.5, "8.9"), "model.name=Qwen/Qwen3-4B model.context=24576")).whole_segments


def test_a_step_waits_for_the_evaluation_where_both_at_once_would_gain_nothing():
    on_policy = "train.max_staleness=0"
    assert plan(RTX4090).evaluates_before_training and plan(CPU, on_policy).evaluates_before_training
    assert not plan(H100, on_policy).evaluates_before_training and not plan(CPU).evaluates_before_training


def test_a_rehearsal_is_compared_with_an_estimate_that_leaves_out_the_samplers_empty_cache():
    layout = plan(H100, "engine.name=embedded").layout
    assert layout.total_gib - layout.gpu_gib == pytest.approx(79.6 / 5)


def test_a_large_gpu_is_shared_and_a_small_one_is_taken_in_turns():
    shared, turns = plan(H100), plan(RTX4090)
    assert [each.takes_turns for each in (shared, turns)] == [False, True]
    assert [each.recipe.train.max_staleness for each in (shared, turns)] == [1, 0]
    assert "max_staleness is 0" in turns.notes[0] and not shared.notes
    for each in (shared, turns):
        settings = settings_of(each)
        assert settings.engine.shares_gpu and settings.engine.takes_turns == each.takes_turns
        assert (settings.devices, settings.engine.gpus, settings.quantize) == (["cuda:0"], [[0]], "nf4")
        assert each.engine == "sglang-adapters" and not each.worker_exports
        assert {"engine", "rehearse"} <= set(setup_titles(each))
    assert not settings_of(turns).whole_segments and not settings_of(shared).whole_segments
    assert float(flags_of(shared)["--mem-fraction-static"]) * 79.6 + shared.layout.gpu_gib < 0.9 * 79.6
    assert plan(H100, "engine.take_turns=true").takes_turns
    assert "rehearse" not in setup_titles(plan(H100, "train.rehearse=false"))


@pytest.mark.parametrize(
    ("settings", "ranks", "servers"),
    [
        ("", 2, [[2], [3], [4]]),
        ("gpus.train=4", 4, [[4]]),
        ("gpus.serve=1", 4, [[4]]),
        ("gpus.train=1 gpus.serve=2", 1, [[1], [2]]),
        ("train.optimizer=adamw_8bit", 1, [[1], [2], [3], [4]]),
        ("model.name=Qwen/Qwen3-32B", 1, [[1, 2], [3, 4]]),
    ],
)
def test_several_gpus_are_split(settings, ranks, servers):
    worker = settings_of(plan(gpus(5, 79.6), settings))
    assert (worker.devices, worker.engine.gpus) == ([f"cuda:{rank}" for rank in range(ranks)], servers)
    assert not worker.engine.shares_gpu


def test_the_worker_counts_among_the_visible_gpus_and_the_locks_as_nvidia_smi_does():
    machine = gpus(2, 79.6)
    cards = [gpu.model_copy(update={"index": index}) for gpu, index in zip(machine.gpus, (6, 3), strict=True)]
    planned = plan(machine.model_copy(update={"gpus": cards}))
    assert planned.gpus_to_lock() == (3, 6)
    assert (settings_of(planned).devices, settings_of(planned).engine.gpus) == (["cuda:1"], [[0]])


@pytest.mark.parametrize(
    ("settings", "modules", "flags"),
    [
        ("", 7, set()),
        ("engine.weights=merged", 0, set()),
        (FULL, 0, set()),
        ("model.name=Qwen/Qwen3-30B-A3B", 4, {"--moe-runner-backend"}),
        ("model.name=openai/gpt-oss-20b", 4, set()),
        ("model.name=Qwen/Qwen3.5-9B", 0, {"--mamba-track-interval"}),
        (
            "model.name=nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
            0,
            {"--moe-runner-backend", "--mamba-track-interval"},
        ),
    ],
)
def test_sglang_gets_adapters_where_it_can_load_them_and_the_models_own_flags(settings, modules, flags):
    planned = plan(gpus(8, 140), settings)
    engine = settings_of(planned).engine
    assert (len(engine.adapter_modules), engine.adapters) == (modules, modules > 0)
    assert planned.engine == ("sglang-adapters" if modules else "sglang")
    assert set(flags_of(planned)) == {"--mem-fraction-static", "--chunked-prefill-size", *flags}


def test_the_users_flags_come_last_and_the_estimate_follows_them():
    planned = plan(gpus(2, 79.6), flags="--mem-fraction-static 0.5")
    assert settings_of(planned).engine.flags[-2:] == ["--mem-fraction-static", "0.5"]
    assert planned.layout.serving.memory_fraction == 0.5


@pytest.mark.parametrize(
    ("settings", "gib"), [("", 12.9 + 0.5), ("train.quantize=none", 0.5), ("engine.weights=merged", 12.9), (FULL, 15.3)]
)
def test_the_disk_counts_what_the_engine_is_sent(tmp_path, settings, gib):
    needs = plan(gpus(8, 140), settings).output_disk(tmp_path)
    assert needs["weights on their way to the engine"][1] == pytest.approx(gib, abs=0.1)


def test_sglang_on_a_cpu_needs_a_named_python_and_has_a_bounded_cache(monkeypatch):
    machine = CPU.model_copy(update={"described": False})
    with pytest.raises(UserError, match=PYTHON_VARIABLE):
        plan(machine, "engine.name=sglang", "starter-tools")
    monkeypatch.setenv(PYTHON_VARIABLE, sys.executable)
    assert plan(machine, name="starter-tools").worker_exports
    planned = plan(machine, "engine.name=sglang", "starter-tools")
    settings = settings_of(planned)
    assert (settings.devices, settings.engine.gpus, settings.engine.python) == (["cpu"], [[]], sys.executable)
    # A GiB holds so many tokens of 32 layers with 5 heads of 64, in float32.
    assert flags_of(planned) == {"--max-total-tokens": str(2**30 // 81920), "--max-running-requests": "64"}
    assert "rehearse" not in setup_titles(planned) and not settings.bfloat16


def test_with_a_vllm_server_every_gpu_trains():
    planned = plan(gpus(2, 79.6), VLLM)
    settings = settings_of(planned)
    assert (planned.engine, planned.serve_gpus, settings.devices) == ("vllm", (), ["cuda:0", "cuda:1"])
    assert (settings.engine.name, settings.engine.adapters, settings.engine.url[-5:]) == ("vllm", True, ":8000")
    assert "engine" not in setup_titles(planned) and not planned.worker_exports


def test_our_own_sampler_is_the_fallback_and_says_why():
    planned = plan(gpus(2, 48, "7.5"), name="single-gpu")
    assert planned.worker_exports and (settings_of(planned).devices, planned.precision) == (["cuda:0"], "float32")
    assert "compute capability 8.0" in planned.notes[0] and "1 stay idle" in planned.notes[1]


def test_a_model_of_unknown_sizes_gets_sglang_only_by_name(tmp_path):
    model = f"model.name={config_folder(tmp_path, 'Qwen3-8B', hidden_size=None, model_type='other')}"
    assert "cannot read this model's sizes" in plan(H100, model).notes[0]
    for machine, titles in ((H100, ["beside", "taking turns"]), (gpus(4, 79.6), ["2 ranks", "3 ranks"])):
        planned = plan(machine, f"{model} engine.name=sglang")
        assert all(title in layout.title for title, layout in zip(titles, planned.layouts, strict=True))
        assert planned.engine == "sglang" and not planned.estimate


def test_an_old_driver_is_refused_before_any_set_up():
    with pytest.raises(UserError, match="too old"):
        plan(gpus(1, 79.6, driver="535.1", cuda="12.2"), name="starter").refuse_unsafe_start()


@pytest.mark.parametrize(("count", "servers"), [(1, None), (3, [[0, 1]]), (4, [[0, 1], [2, 3]])])
def test_an_evaluation_gives_sglang_all_the_gpus_that_it_can_use(count, servers):
    recipe = load_recipe("swegym-qwen3-32b-qlora", ["gpus.train=3", "engine.take_turns=true", "engine.weights=adapter"])
    if not servers:
        with pytest.raises(UserError, match="does not fit") as refusal:
            EmbeddedBackend().serving_plan(recipe, gpus(count, 44.4))
        assert "--endpoint" in refusal.value.fix
        return
    planned = EmbeddedBackend().serving_plan(recipe, gpus(count, 44.4))
    settings = settings_of(planned)
    assert (settings.engine.gpus, planned.engine, planned.train_gpus) == (servers, "sglang", ())
    assert settings.serve_only and settings.bfloat16 and not (settings.engine.adapters or settings.engine.shares_gpu)


@pytest.mark.parametrize(
    ("machine", "settings", "cause"),
    [
        (H100, "engine.name=vllm", "needs a server"),
        (H100, f"{VLLM} engine.name=sglang", "engine.url names"),
        (H100, f"{VLLM} train.lora_rank=0", "only with LoRA"),
        (H100, f"{VLLM} train.quantize=nf4", "train.quantize does not go"),
        (H100, f"{VLLM} gpus.serve=1", "gpus.serve does not go"),
        (H100, f"{FULL} engine.take_turns=true", "only with LoRA"),
        (H100, f"{FULL} engine.weights=adapter", "only with LoRA"),
        (H100, "model.name=Qwen/Qwen3.5-4B engine.weights=adapter", "cannot load the adapters"),
        (H100, f"{FULL} model.name=openai/gpt-oss-20b engine.name=sglang", "MXFP4"),
        (H100, "gpus.train=2", "need 2 GPUs, and 1 can"),
        (gpus(4, 79.6), "gpus.train=4", "need 5 GPUs, and 4 can"),
        (gpus(4, 79.6), "gpus.train=2 train.optimizer=adamw_8bit", "needs one training GPU"),
        (gpus(4, 79.6), "gpus.train=2 engine.name=embedded", "own sampler uses one"),
        (gpus(4, 79.6), "engine.take_turns=true", "is for one GPU"),
        (gpus(1, 23.6, memory_gib=24), "", "host memory"),
    ],
)
def test_what_cannot_work_is_refused_by_name(machine, settings, cause):
    with pytest.raises(UserError, match=cause):
        plan(machine, settings)


@pytest.mark.parametrize("flags", ["--tp-size=2", "--quantization fp8", "--mem-fraction-static 8"])
def test_flags_that_would_undo_the_plan_are_refused(flags):
    with pytest.raises(UserError, match=flags[:9]):
        plan(H100, flags=flags)


@pytest.mark.parametrize(
    ("machine", "settings", "changes"),
    [
        (RTX4090, "model.context=32768", ["model.context=17408"]),
        (RTX4090, "train.quantize=none", ["model.context=2048", "train.quantize=nf4"]),
        (RTX4090, FULL, ["train.lora_rank=16 train.quantize=nf4"]),
        (RTX4090, "engine.take_turns=false", ["engine.take_turns=auto"]),
        (H100, FULL, ["train.lora_rank=16"]),
        (gpus(4, 44.4), "model.name=Qwen/Qwen3-32B", ["model.context=12288"]),
    ],
)
def test_a_refusal_names_the_nearest_things_that_fit(machine, settings, changes):
    with pytest.raises(UserError, match="GiB  in all") as refusal:
        plan(machine, settings)
    named = re.findall(r'(\w+\.\w+) (?:=|to) "?(\w+)', refusal.value.fix)
    assert [f"{key}={value}" for key, value in named] == " ".join(changes).split()
    for change in changes:
        assert plan(machine, f"{settings} {change}").layout.engine == "sglang"


def test_a_run_that_has_trained_is_warned_where_a_new_one_is_refused():
    words = "train.lora_rank=0 train.lr=1e-6"
    with pytest.raises(UserError, match="does not fit"):
        plan(gpus(1, 31.4), words, "single-gpu")
    (folder := run_folder("old")).create()
    folder.recipe.write_text(dump_recipe(load_recipe("single-gpu", words.split())))
    (folder.path / "checkpoints" / step_name(1)).mkdir(parents=True)
    resumed = plan(gpus(1, 31.4), name=str(folder.recipe), folder=folder)
    assert resumed.worker_exports and any("may not fit" in note for note in resumed.notes)


def test_a_run_whose_rehearsal_ran_out_of_memory_takes_turns_from_then_on():
    (folder := run_folder("r")).create()
    first = plan(H100, folder=folder)
    folder.recipe.write_text(dump_recipe(first.recipe))
    Rehearsals(ran_out=list(first._layouts_by_key())[:1]).write(folder.path)
    resumed = plan(H100, name=str(folder.recipe), folder=folder)
    for later in (first.as_rehearsed(folder.path), resumed):
        assert later.takes_turns and later.recipe.train.max_staleness == 0 and settings_of(later).on_policy
    assert not first.takes_turns and resumed._layouts_by_key().keys() == first._layouts_by_key().keys()
    assert not plan(H100, "model.context=8192", folder=folder).takes_turns


def test_concurrency_follows_the_cache_the_cores_and_the_memory():
    def sized(settings="engine.name=embedded", **machine):
        return plan(gpus(1, 79.6, **machine), settings, "single-gpu").recipe.train.concurrency

    # A token takes 2 x 2 x 28 x 8 x 128 bytes, and our own sampler's cache a fifth of the GPU.
    assert sized() == int(79.6 / 5 * 2**30 / (114_688 * 3072)) == 48
    assert [sized(cpus=1), sized(memory_gib=7)] == [32, 28]
    assert sized("engine.name=embedded cluster.address=auto", cpus=1) == 48
    assert [sized(""), sized("", cpus=10), sized("", cpus=1)] == [128, 20, 8]
