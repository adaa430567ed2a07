import os
import subprocess
import sys
import sysconfig
import tomllib
from contextlib import nullcontext
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from appliance.errors import InfraError, UserError
from appliance.install import environment, extras
from appliance.install.extras import extra_python
from appliance.machine.detect import Gpu, Machine
from appliance.trainers.embedded.compiler import check_compiler
from appliance.trainers.embedded.environment import check_driver, planned_python, trainer_python, trainer_ready
from appliance.trainers.model.config import HubConfig
from appliance.utils.paths import PACKAGE
from tests.install.mirror import Mirror, is_package_setting, make_wheel, pin, script

PROJECT = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())


def quiet(detail: str, done: int = 0, total: int = 0) -> None:
    pass


def output(python: Path, code: str) -> str:
    return subprocess.check_output([python, "-P", "-c", code], env={}, cwd="/", text=True, timeout=600).strip()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes this Python seem to have other versions of the trainer's packages."""
    monkeypatch.setenv("APPLIANCE_HOME", str(tmp_path / "state folder"))

    def install(torch="2.13.0", transformers="5.27.1", peft="0.22.0", cuda=None) -> None:
        site = tmp_path / "site"
        for name, version in {"torch": torch, "transformers": transformers, "peft": peft}.items():
            info = site / f"{name}-{version}.dist-info"
            info.mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (site / "torch").mkdir()
        (site / "torch/version.py").write_text(f"__all__ = ['cuda', 'hip']\ncuda: Optional[str] = {cuda!r}\n")
        monkeypatch.syspath_prepend(site)

    return install


@pytest.fixture
def mirror(tmp_path, monkeypatch, installed):
    """Small stand-ins for the locks, PyPI and PyTorch's index, on a Python whose own torch is too old."""
    installed(torch="1.0")
    for variable in filter(is_package_setting, list(os.environ)):
        if variable != "APPLIANCE_HOME":
            monkeypatch.delenv(variable)
    with Mirror(tmp_path / "mirror", password="hunter2") as mirror:
        pypi = mirror.folder / "simple"
        locks = {
            "base": pin(make_wheel(pypi / "tiny", "tiny", "1")),
            "trainer": pin(make_wheel(pypi / "peft", "peft", "1", padding=3 << 20)),
            "cuda": pin(make_wheel(pypi / "torch", "torch", "2.13.0", "PyPI"), "==="),
            "fla": pin(make_wheel(pypi / "fla", "fla", "1")),
            "quantize": pin(make_wheel(pypi / "torchao", "torchao", "1")),
        }
        for layer, text in locks.items():
            (tmp_path / f"{layer}.txt").write_text(text)
        for module in (environment, extras):
            monkeypatch.setattr(module, "lock_file", lambda layer: tmp_path / f"{layer}.txt")
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"{mirror.url}/simple")
        monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "my wheels"))
        monkeypatch.setenv("APPLIANCE_TORCH_INDEX", f"{mirror.url}/cpu")
        yield mirror


@pytest.mark.parametrize(
    ("versions", "on_cpu", "on_cuda"),
    [
        ({"torch": "2.13.0+cpu"}, True, False),
        ({"torch": "2.14.1", "cuda": "13.0"}, True, True),
        ({"torch": "2.9.1", "cuda": "12.8"}, False, False),
        ({"transformers": "6.0.0"}, False, False),
        ({"peft": "0.21.9"}, False, False),
    ],
)
def test_this_python_is_used_when_its_packages_fit(installed, versions, on_cpu, on_cuda):
    installed(**versions)
    assert (trainer_ready(cuda=False), trainer_ready(cuda=True)) == (on_cpu, on_cuda)
    if on_cpu:
        assert trainer_python(False, quiet) == Path(sys.executable)


def test_the_check_does_not_import_torch():
    code = "from appliance.trainers.embedded.environment import *; trainer_ready(True); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, timeout=120) == b"False\n"


@pytest.mark.parametrize(
    ("layers", "requirements"),
    [
        (["base"], PROJECT["project"]["dependencies"]),
        (["base", "trainer", "cuda"], PROJECT["project"]["optional-dependencies"]["embedded"]),
        (["base", "trainer", "finetune"], PROJECT["project"]["optional-dependencies"]["finetune"]),
        (["base", "trainer", "quantize"], PROJECT["project"]["optional-dependencies"]["quantize"]),
        (["base", "trainer", "gguf"], PROJECT["project"]["optional-dependencies"]["gguf"]),
        (["base", "trainer", "fla"], PROJECT["project"]["optional-dependencies"]["fla"]),
        *(
            (["base", name], PROJECT["project"]["optional-dependencies"][name])
            for name in ("report", "skills", "tune", "modal")
        ),
        (["base", "trainer", "dev"], PROJECT["dependency-groups"]["dev"]),
    ],
)
def test_the_locks_satisfy_pyproject(layers, requirements):
    text = "".join(environment.lock_file(layer).read_text() for layer in layers)
    assert "://" not in text
    pins = [Requirement(line.rstrip(" \\")) for line in text.splitlines() if line[0].isalnum()]
    for wanted in map(Requirement, requirements):
        name = wanted.name.lower().replace(".", "-").replace("_", "-")
        versions = [next(iter(pinned.specifier)).version for pinned in pins if pinned.name == name]
        assert versions and all(map(wanted.specifier.contains, versions)), f"{wanted}: run setup/lock.sh"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cuda", "cpu_builds", "origin"),
    [
        (False, ["folder", "index"], "folder"),
        (False, ["index"], "index"),
        (False, [], "PyPI"),
        (True, ["folder", "index"], "PyPI"),
    ],
)
def test_torch_comes_from_the_first_source_that_has_it(mirror, tmp_path, cuda, cpu_builds, origin):
    folders = {"folder": tmp_path / "my wheels", "index": mirror.folder / "cpu/torch"}
    for source in cpu_builds:
        make_wheel(folders[source], "torch", "2.13.0+cpu", source)
    assert output(trainer_python(cuda, quiet), "import torch; print(torch.ORIGIN)") == origin
    assert trainer_ready(cuda)
    assert not trainer_ready(not cuda)


def test_an_extra_that_this_python_lacks_gets_an_environment_of_its_own(mirror, tmp_path, monkeypatch):
    with_charts = PROJECT["project"]["optional-dependencies"] | {"charts": ["charts>=1.0"]}
    monkeypatch.setattr(extras, "project_metadata", lambda: {"optional-dependencies": with_charts})
    (tmp_path / "charts.txt").write_text(pin(make_wheel(mirror.folder / "simple/charts", "charts", "1")))
    python = extra_python("charts", quiet)
    assert output(python, "import appliance, charts, tiny; print(charts.VERSION)") == "1"
    assert extra_python("charts", pytest.fail) == python
    assert extra_python("report", pytest.fail) == Path(sys.executable)


def test_quantisation_is_installed_only_when_asked_for_and_fla_only_for_cuda(mirror):
    code = "from importlib.util import find_spec; print(*filter(find_spec, ['fla', 'torchao']))"
    assert output(trainer_python(True, quiet), code) == "fla"
    assert not trainer_ready(True, quantize=True)
    planned = planned_python(False, quantize=True)
    assert trainer_python(False, quiet, quantize=True) == planned
    assert output(planned, code) == "torchao"


def gpu_machine(**fields) -> Machine:
    gpus = [Gpu(name="RTX 4090", memory_gib=24, capability="8.9")]
    return Machine(**{"gpus": gpus, "cpus": 8, "memory_gib": 64, "disk_gib": 100} | fields)


@pytest.mark.parametrize(
    ("own_cuda", "fields", "refused"),
    [
        (None, {"driver": "575.57", "cuda": "12.9"}, True),
        (None, {"driver": "535.1"}, True),
        (None, {"driver": "580.65", "cuda": "13.0"}, False),
        (None, {"driver": "535.1", "cuda": "13.0"}, False),  # With NVIDIA's package for forward compatibility.
        (None, {}, False),
        (None, {"gpus": [], "cuda": "12.2"}, False),
        ("12.8", {"cuda": "12.2"}, False),
        ("12.8", {"cuda": "12.2", "described": True}, True),
    ],
)
def test_the_driver_is_compared_with_the_pytorch_that_would_run(installed, own_cuda, fields, refused):
    installed(cuda=own_cuda)
    with pytest.raises(UserError, match=r"(?s)has CUDA 13\.0.*driver 580 or newer") if refused else nullcontext():
        check_driver(gpu_machine(**fields))


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_next"])
def test_a_model_with_triton_kernels_is_refused_without_a_compiler_or_headers(installed, tmp_path, monkeypatch, kind):
    installed()
    config = HubConfig(tmp_path, {"model_type": kind})
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_, **__: str(tmp_path))
    check_compiler(gpu_machine(), HubConfig(tmp_path, {"model_type": "gpt_oss"}))
    check_compiler(gpu_machine(described=True), config)
    check_compiler(gpu_machine(gpus=[]), config)
    with pytest.raises(UserError, match=r"(?s)need a C compiler\..*apt-get install gcc"):
        check_compiler(gpu_machine(), config)
    script(tmp_path / "bin/gcc", "exit 1")
    with pytest.raises(UserError, match="need Python's headers"):
        check_compiler(gpu_machine(), config)
    (tmp_path / "Python.h").touch()
    with pytest.raises(UserError, match="gcc cannot"):
        check_compiler(gpu_machine(), config)
    monkeypatch.setenv("CC", str(script(tmp_path / "other-cc", "exit 0")))
    check_compiler(gpu_machine(), config)


def test_downloads_are_reported_and_happen_once(mirror):
    reports = []
    python = trainer_python(True, lambda detail, done=0, total=0: reports.append((done, total)))
    assert reports.index((0, 3 << 20)) < reports.index((3 << 20, 3 << 20))
    mirror.requests.clear()
    assert trainer_python(True, pytest.fail) == python
    assert not mirror.requests


def test_an_extra_index_with_wheels_for_another_python_does_not_hide_the_main_one(mirror, monkeypatch):
    wheel = make_wheel(mirror.folder / "extra/tiny", "tiny", "1")
    wheel.rename(wheel.with_name("tiny-1-cp39-cp39-manylinux_2_28_x86_64.whl"))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{mirror.url}/extra")
    assert output(trainer_python(True, quiet), "import tiny; print(tiny.VERSION)") == "1"
    assert "/extra/tiny/" in mirror.requests


def test_a_package_with_another_checksum_is_refused(mirror):
    make_wheel(mirror.folder / "simple/tiny", "tiny", "1", "tampered")
    with pytest.raises(InfraError, match="Hash mismatch") as raised:
        trainer_python(True, quiet)
    assert "hunter2" not in str(raised.value)
    assert not trainer_ready(True)


def test_progress_can_cancel_a_stalled_download(mirror):
    def cancel(detail: str, done: int = 0, total: int = 0) -> None:
        if mirror.holding.is_set():
            raise KeyboardInterrupt

    mirror.held = "peft-1"
    with pytest.raises(KeyboardInterrupt):
        trainer_python(True, cancel)
    assert not trainer_ready(True)
    mirror.release.set()
    assert output(trainer_python(True, quiet), "import peft; print(peft.VERSION)") == "1"


@pytest.mark.slow
def test_the_real_locks_give_a_python_that_runs_the_trainers_packages(installed):
    installed(torch="1.0")
    code = (
        "import aiohttp, orjson, peft, torch, transformers, appliance.utils.paths;"
        "print(torch.ones(3).sum().item(), appliance.utils.paths.PACKAGE)"
    )
    python = trainer_python(False, quiet)
    assert python != Path(sys.executable)
    assert output(python, code) == f"3.0 {PACKAGE}"
