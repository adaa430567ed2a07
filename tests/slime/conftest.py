"""The real Slime, Megatron, Ray, router and SGLang on a CPU. CONTRIBUTING.md says how to run these tests."""

import os
import subprocess
from pathlib import Path

import pytest

from appliance.recipe.schema import SlimeConfig
from appliance.trainers.slime.stack.select import select_stack
from tests.support.runtimes import open_folder

HERE = Path(__file__).parent
_NEEDED = ("APPLIANCE_TEST_SLIME", "APPLIANCE_TEST_MEGATRON", "APPLIANCE_TEST_STACK_PYTHON")


@pytest.fixture(scope="session")
def stack_settings(bwrap, shared_cache):
    """The variables that lead to the stack. Its state folder is shared: the checkouts take a while."""
    if lacking := [name for name in _NEEDED if not os.environ.get(name)]:
        pytest.skip(
            f"Needs checkouts of Slime and Megatron-LM, and a Python for them: set {', '.join(lacking)}. "
            "See CONTRIBUTING.md."
        )
    slime, megatron, python = (os.environ[name] for name in _NEEDED)
    with open_folder() as folder:
        (folder / "cache").symlink_to(shared_cache)
        subprocess.run([python, "-m", "venv", "--without-pip", folder / "python"], check=True)
        ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
        (site,) = folder.glob("python/lib/*/site-packages")
        (site / "cpu.pth").write_text(f"{subprocess.check_output(ask, text=True)}{HERE / 'cpu'}\nimport without_gpus\n")
        yield {
            "APPLIANCE_HOME": str(folder),
            "APPLIANCE_SLIME_URL": slime,
            "APPLIANCE_MEGATRON_URL": megatron,
            "APPLIANCE_STACK_PYTHON": str(folder / "python/bin/python"),
        }


@pytest.fixture(scope="session")
def cpu_stack(stack_settings):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in stack_settings.items():
            patch.setenv(name, value)
        stack = select_stack(SlimeConfig(stack="present"), [])
        stack.ensure(lambda *_: None)
    return stack


@pytest.fixture
def box(stack_settings, monkeypatch):
    """The state folder of what seems to be a box with two GPUs. SEEMING_GPUS changes their number."""
    for name, value in (stack_settings | {"SEEMING_GPUS": "2"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(HERE / "nvml"), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Path(stack_settings["APPLIANCE_HOME"])
