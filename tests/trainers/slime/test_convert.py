"""Our side of a conversion, with a small script for the converter. tests/slime/test_export.py runs the real one."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from appliance.errors import InfraError
from appliance.machine.detect import Gpu
from appliance.recipe.loading import load_recipe
from appliance.trainers.model.download import config_folder
from appliance.trainers.slime.convert import conversion_gpus, convert_weights, converted_folder
from appliance.utils.commands import run_command
from tests.support.commands import ROOT

CONVERTER = """
import os, pathlib, sys
out = pathlib.Path(sys.argv[sys.argv.index("--save") + 1])
(out / "release").mkdir()
for name in ("release/common.pt", "release/__0_0.distcp", "latest_checkpointed_iteration.txt"):
    (out / name).write_text("release")
if "--crash" in sys.argv:
    sys.exit("Shape mismatch loading the embedding")
if "--cut-short" not in sys.argv:
    (out / "release/.metadata").write_text("complete")
"""
MEETING = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group(backend="gloo", world_size=int(os.environ["WORLD_SIZE"]), rank=int(os.environ["RANK"]))
dist.all_reduce(total := torch.tensor(1 + int(os.environ["LOCAL_RANK"])))
if dist.get_rank():
    sys.exit(f"The sum is {total}, with {sys.argv[1:]}")
time.sleep(600)
"""


class ScriptStack:
    """Runs the tool that the command names, as a single rank."""

    key = "one"

    def __init__(self, slime):
        self.slime, self.runs = slime, 0
        (slime / "tools").mkdir(parents=True)
        (slime / "tools/convert_hf_to_torch_dist.py").write_text(CONVERTER)

    def run(self, what, arguments, *, seconds, **_):
        self.runs += 1
        return run_command(what, [sys.executable, *arguments[3:]], seconds=seconds)


@pytest.fixture
def stack(state, tmp_path):
    return ScriptStack(tmp_path / "slime")


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "my model").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_text("weights")
    return folder


def test_a_model_is_converted_once_until_the_result_is_damaged(model, stack):
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(lambda _: convert_weights(model, [], stack, [0], print), range(3)))
    assert folder == converted_folder(model, [], stack) and stack.runs == 1
    (folder / "release/.metadata").unlink()
    assert (convert_weights(model, [], stack, [0], print) / "release/.metadata").exists() and stack.runs == 2


@pytest.mark.parametrize(("flag", "message"), [("--crash", "Shape mismatch"), ("--cut-short", r"without .*\.metadata")])
def test_a_failed_conversion_leaves_nothing(model, stack, state, flag, message):
    with pytest.raises(InfraError, match=message):
        convert_weights(model, [flag], stack, [0], print)
    assert not any(path.is_dir() for path in (state / "weights").iterdir())


def test_other_weights_flags_or_pins_get_another_folder(model, stack):
    folders = [converted_folder(model, [], stack), converted_folder(model, ["--swiglu"], stack)]
    (model / "model.safetensors").write_text("other weights")
    folders.append(converted_folder(model, [], stack))
    stack.key = "two"
    assert len({*folders, converted_folder(model, [], stack)}) == 4


def test_weights_are_known_by_their_content_and_not_by_their_size_and_time(model, stack):
    weights, first = model / "model.safetensors", converted_folder(model, [], stack)
    weights.touch()
    assert converted_folder(model, [], stack) == first
    before = weights.stat()
    weights.write_text("WEIGHTS")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert converted_folder(model, [], stack) != first


def test_a_hub_model_has_its_folder_before_its_weights(real_model, stack, tmp_path):
    assert config_folder(load_recipe("starter").model) == real_model
    early, other = (tmp_path / real_model.parts[-3] / "snapshots" / each for each in (real_model.name, "0" * 40))
    assert converted_folder(early, [], stack) == converted_folder(real_model, [], stack)
    assert converted_folder(other, [], stack) != converted_folder(real_model, [], stack)


@pytest.mark.parametrize(("gib", "count"), [(8, 1), (57, 2), (140, 4), (400, 6)])
def test_a_conversion_takes_as_few_gpus_as_hold_the_model(gib, count):
    present = [Gpu(name="GPU", memory_gib=80 if index > 1 else 8, capability="9.0", index=index) for index in range(8)]
    assert conversion_gpus(gib, range(2, 8), present) == range(2, 2 + count)


@pytest.mark.slow
def test_ranks_meet_without_a_port_and_the_first_failure_ends_them(tmp_path):
    (tool := tmp_path / "tool.py").write_text(MEETING)
    command = [sys.executable, "-m", "appliance.trainers.slime.worker.tools", "2", tool, "--flag"]
    variables = {"PYTHONPATH": str(ROOT), "MASTER_PORT": "none", "RANK": "7", "GLOO_SOCKET_IFNAME": "lo"}
    with pytest.raises(InfraError, match=r"(?s)exit status 1.*The sum is 3, with \['--flag'\]"):
        run_command("It", command, seconds=300, env=os.environ | variables)
