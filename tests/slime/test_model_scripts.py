"""The arguments derived from published configs, against those that Slime's makers wrote by hand."""

import json
import subprocess

import pytest

from appliance.trainers.slime.plan.model_flags import read_model
from tests.slime.parsing import HERE, outcomes, planned_flags
from tests.trainers.slime.plan.published import CONFIGS, box, config_folder

SPELLINGS = {"use_rotary_position_embeddings"}
"""An older way to say --position-embedding-type rope, which is compared."""


def script_flags(stack, name):
    script = stack.slime / "scripts/models" / f"{name[0].lower()}{name[1:]}.sh"
    shown = subprocess.check_output(["bash", "-c", 'source "$0"; printf "%s\\n" "${MODEL_ARGS[@]}"', script], text=True)
    return shown.splitlines()


def planned(folder, model):
    machine = box("B200", memory_gib=2000)
    return planned_flags(folder, machine, "swegym-qwen3.5-4b", f"model.name={model}", "model.context=8192")


@pytest.fixture(scope="module")
def parsed(cpu_stack, tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("scripts"), {}
    for name in CONFIGS:
        model = config_folder(folder, name)
        lines[name], ours = planned(folder, model), list(read_model(model).flags)
        assert lines[name][: len(ours)] == ours
        lines[f"{name}.sh"] = script_flags(cpu_stack, name) + lines[name][len(ours) :]
    return outcomes(cpu_stack, folder, lines)


@pytest.mark.parametrize("name", CONFIGS)
def test_megatron_gets_the_same_arguments_as_from_slimes_script(parsed, name):
    assert "refused" not in parsed[name], parsed[name]
    ours, theirs = parsed[name]["args"], parsed[f"{name}.sh"]["args"]
    different = {key: (ours[key], theirs[key]) for key in ours.keys() - SPELLINGS if ours[key] != theirs[key]}
    assert list(different) == (["custom_model_provider_path"] if "3.2" in name else []), different


def test_llama_3_2_gets_its_own_rotary_frequencies_which_slime_alone_does_not_give(cpu_stack, tmp_path):
    model = config_folder(tmp_path, "Llama3.2-3B-Instruct", num_hidden_layers=1, intermediate_size=8, vocab_size=256)
    words = ["swegym-qwen3.5-4b", f"model.name={model}", "model.context=2048"]
    out = tmp_path / "frequencies.json"
    script = [str(HERE / "rotary_frequencies.py"), str(out), *planned_flags(tmp_path, box(count=2), *words)]
    cpu_stack.run("build", script, readable=[HERE], writable=[tmp_path], seconds=600, progress=lambda *_: None)
    found = json.loads(out.read_text())
    assert found["ours"] == pytest.approx(found["transformers"], rel=1e-5)
    assert found["slime"][-1] == pytest.approx(4 * found["transformers"][-1], rel=1e-5)
