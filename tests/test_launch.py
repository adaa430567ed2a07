"""launch.sh with the real uv. Most tests give it a one-package lock, a mirror on loopback and a stand-in program."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from appliance.utils.paths import home
from tests.install.mirror import Mirror, is_package_setting, link_programs, living, make_wheel, pin, wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parent.parent
PASSWORD = "hunter2"
NOBODY = 65534
STOCK_PROGRAMS = "awk bash cat chmod cp dd dirname grep gzip mkdir mktemp mv od readlink rm sed sha256sum timeout uname"
STAND_IN = """
import json, subprocess, sys, tiny

code = "import appliance.utils.paths; print(appliance.utils.paths.PACKAGE)"
child = subprocess.check_output([sys.executable, "-P", "-c", code], env={}, cwd="/", text=True).strip()
print(json.dumps({"arguments": sys.argv[1:], "prefix": sys.prefix, "child": child, "tiny": tiny.VERSION}))
sys.exit(7 if "fail" in sys.argv else 0)
"""


def copy_checkout(folder: Path) -> Path:
    for name in ("appliance", "setup", "recipes"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "launch.sh", folder)
    return folder


@dataclass
class Machine:
    folder: Path
    mirror: Mirror
    env: dict[str, str]
    user: int | None = None

    def checkout(self, name: str = "my checkout", tiny: str = "1") -> Path:
        folder = self.folder / name
        if not folder.exists():
            copy_checkout(folder)
        (folder / "appliance/__main__.py").write_text(STAND_IN)
        (folder / "setup/locks/base.txt").write_text(pin(self.mirror.folder / f"tiny/tiny-{tiny}-py3-none-any.whl"))
        return folder

    def start(self, checkout: Path, *arguments: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            ["bash", checkout / "launch.sh", *arguments],
            env=self.env,
            cwd=self.folder,
            user=self.user,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def launch(self, checkout: Path, *arguments: str) -> dict:
        return finish(self.start(checkout, *arguments))

    def failure(self, checkout: Path) -> str:
        process = self.start(checkout)
        out, errors = process.communicate(timeout=300)
        assert (process.returncode, out) == (1, "")
        assert "\nFix: " in errors and "Traceback" not in errors and PASSWORD not in errors
        return errors


def finish(process: subprocess.Popen[str]) -> dict:
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    assert PASSWORD not in errors
    return json.loads(out) | {"errors": errors}


@pytest.fixture(scope="module")
def uv_wheel(tmp_path_factory) -> Path:
    """The real wheel, from wherever this machine's pip gets it."""
    folder = tmp_path_factory.mktemp("uv")
    version = (ROOT / "setup/tools.sh").read_text().split("uv_version=")[1].split()[0]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder, f"uv=={version}"]
    subprocess.run(download, check=True, timeout=600)
    return next(folder.iterdir())


@pytest.fixture
def machine(uv_wheel):
    # Not tmp_path, which another user cannot enter.
    with tempfile.TemporaryDirectory() as name, Mirror(Path(name, "mirror"), PASSWORD) as mirror:
        folder = Path(name).resolve()
        (mirror.folder / "uv").mkdir()
        shutil.copy(uv_wheel, mirror.folder / "uv")
        for version in "12":
            make_wheel(mirror.folder / "tiny", "tiny", version)
        env = {key: value for key, value in os.environ.items() if not is_package_setting(key) and "XDG_" not in key}
        env |= {
            "HOME": str(folder / "home"),
            "APPLIANCE_HOME": str(folder / "state folder"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": mirror.url,
        }
        yield Machine(folder, mirror, env)


def test_a_fresh_launch_runs_the_real_program_and_writes_nothing_in_the_checkout(tmp_path):
    checkout = copy_checkout(tmp_path / "my checkout")
    before = sorted(checkout.rglob("*"))
    env = os.environ | {"APPLIANCE_HOME": str(tmp_path / "state folder"), "PYTHONDONTWRITEBYTECODE": "1"}
    launch = ["bash", checkout / "launch.sh", "doctor", "--json"]
    first = subprocess.run(launch, env=env, capture_output=True, text=True, timeout=900)
    assert first.returncode == 0, first.stderr
    assert json.loads(first.stdout)["machine"]["cpus"] > 0

    (environment,) = (tmp_path / "state folder/envs").glob("main-*")
    (tmp_path / "link").symlink_to(environment / "bin/appliance")
    assert b"doctor" in subprocess.check_output([tmp_path / "link", "--help"], timeout=120)
    assert not list(environment.glob("lib/*/site-packages/torch"))
    assert list(environment.glob("caches/bytecode/**/pydantic/main.*.pyc"))
    assert sorted(checkout.rglob("*")) == before


def test_a_second_launch_only_passes_on_arguments_and_exit_status(machine):
    checkout = machine.checkout()
    assert "Setting up in" in machine.launch(checkout)["errors"]
    machine.mirror.requests.clear()
    second = machine.launch(checkout, "a b", "", "*")
    assert (second["arguments"], second["errors"], machine.mirror.requests) == (["launch", "a b", "", "*"], "", [])
    failing = machine.start(checkout, "fail")
    failing.communicate(timeout=120)
    assert failing.returncode == 7


def test_checkouts_that_share_a_state_folder_run_their_own_code(machine):
    one, two = machine.checkout("one"), machine.checkout("two")
    machine.env["PYTHONPATH"] = str(two)
    for checkout in (one, two, one):
        assert machine.launch(checkout)["child"] == str(checkout / "appliance")


def test_a_changed_lock_or_a_lost_python_rebuilds(machine):
    old = machine.launch(machine.checkout(tiny="1"))
    new = machine.launch(machine.checkout(tiny="2"))
    assert (old["tiny"], new["tiny"]) == ("1", "2")
    assert Path(old["prefix"], "ready").exists(), "A run may still be using it."
    python = Path(new["prefix"], "bin/python")
    python.unlink()
    python.symlink_to(machine.folder / "removed")
    assert machine.launch(machine.checkout(tiny="2"))["tiny"] == "2"


def test_launches_at_the_same_time_build_once(machine):
    checkout = machine.checkout()
    results = [finish(process) for process in [machine.start(checkout) for _ in range(3)]]
    assert sum("Installing Python packages" in result["errors"] for result in results) == 1


@pytest.mark.parametrize(
    ("during", "ending"), [("uv-0", signal.SIGKILL), ("tiny-1", signal.SIGKILL), ("tiny-1", signal.SIGINT)]
)
def test_an_interrupted_launch_leaves_no_process_and_the_next_one_works(machine, during, ending):
    checkout = machine.checkout()
    machine.mirror.held = during
    process = machine.start(checkout)
    assert machine.mirror.holding.wait(120)
    children = psutil.Process(process.pid).children(recursive=True)
    assert children and not any(PASSWORD in " ".join(child.cmdline()) for child in children)
    os.killpg(process.pid, ending)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    wait_until(lambda: not list(living(children)), "the installers to end")
    machine.mirror.release.set()
    assert machine.launch(checkout)["tiny"] == "1"


@pytest.mark.parametrize("downloader", ["curl", "wget", "python3"])
def test_any_one_downloader_is_enough(machine, downloader):
    machine.env["PATH"] = str(link_programs(machine.folder / "bin", downloader, *STOCK_PROGRAMS.split()))
    machine.env["APPLIANCE_PYTHON"] = sys.executable
    assert machine.launch(machine.checkout())["tiny"] == "1"


def test_a_wheel_folder_is_enough(machine):
    wheels = machine.folder / "my wheels"
    wheels.mkdir()
    for wheel in machine.mirror.folder.glob("*/*.whl"):
        shutil.copy(wheel, wheels)
    machine.env |= {"PIP_FIND_LINKS": f"{machine.folder}/missing {wheels.as_uri()}", "PIP_NO_INDEX": "1"}
    assert machine.launch(machine.checkout())["tiny"] == "1"
    assert not machine.mirror.requests


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test already runs as an ordinary user")
def test_an_ordinary_user_needs_only_a_state_folder(machine):
    checkout = machine.checkout()
    machine.folder.chmod(0o755)
    machine.user = NOBODY
    assert "Cannot write to" in machine.failure(checkout)
    os.mkdir(machine.env["APPLIANCE_HOME"])
    os.chown(machine.env["APPLIANCE_HOME"], NOBODY, NOBODY)
    assert machine.launch(checkout)["tiny"] == "1"


def test_a_uv_with_another_checksum_is_refused(machine, uv_wheel):
    with (machine.mirror.folder / "uv" / uv_wheel.name).open("ab") as wheel:
        wheel.write(b"x")
    assert "does not have the pinned checksum" in machine.failure(machine.checkout())
    assert not list((machine.folder / "state folder/tools").iterdir())


def test_a_missing_package_or_a_wrong_python_is_explained(machine):
    checkout = machine.checkout()
    shutil.rmtree(machine.mirror.folder / "tiny")
    assert "tiny" in machine.failure(checkout)
    machine.env["APPLIANCE_PYTHON"] = "/bin/false"
    assert "APPLIANCE_PYTHON is /bin/false" in machine.failure(checkout)


def test_without_a_python_that_fits_one_is_fetched(machine):
    checkout = machine.checkout()
    tools = checkout / "setup/tools.sh"
    tools.write_text(tools.read_text().replace("python_versions='", "python_versions='>=3.99,"))
    machine.env["UV_PYTHON_INSTALL_MIRROR"] = f"{machine.mirror.url}/python"
    assert "Cannot download Python" in machine.failure(checkout)
    assert any(path.startswith("/python/") and "cpython-3.12" in path for path in machine.mirror.requests)


def shell(code: str, env: dict[str, str], cwd: Path) -> str:
    return subprocess.check_output(["bash", "-euc", code, "bash", ROOT], env=env, cwd=cwd, text=True, timeout=60)


@pytest.mark.parametrize(
    "variables",
    [{}, {"XDG_DATA_HOME": "/data"}, {"APPLIANCE_HOME": ""}, {"APPLIANCE_HOME": "~/a b"}, {"APPLIANCE_HOME": "here"}],
)
def test_the_shell_and_the_package_agree_on_the_state_folder(tmp_path, monkeypatch, variables):
    env = {"HOME": "/home/some one", **variables}
    answer = shell('source "$1/setup/environment.sh"; state_folder', env, tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in ("APPLIANCE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert answer == f"{home()}\n"


def test_pips_files_and_variables_rank_as_in_pip(tmp_path):
    files = {
        "system/pip/pip.conf": "[global]\nindex-url = https://system\ncert = /system.pem\n[install]\nproxy: first\n",
        ".config/pip/pip.conf": (
            "[global]\r\n# cert = /comment.pem\r\nindex_url = https://user\r\nproxy = second\r\n"
            "extra-index-url =\r\n    https://a\r\n    https://b?x=1\r\ntrusted-host = file\r\n"
            "[download]\r\nindex-url = https://download\r\n"
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    env = {"HOME": str(tmp_path), "XDG_CONFIG_DIRS": str(tmp_path / "system"), "PIP_TRUSTED_HOST": "variable"}
    code = (
        'source "$1/setup/pip_settings.sh";'
        "for key in index-url extra-index-url proxy trusted-host; do pip_setting $key; done"
    )
    assert shell(code, env, tmp_path).splitlines() == ["https://user", "https://a https://b?x=1", "first", "variable"]


def test_a_benchmark_that_does_not_exist_lists_those_that_do():
    done = subprocess.run(["bash", ROOT / "launch.sh", "benchmark", "grpo"], capture_output=True, text=True)
    assert done.returncode == 2 and "grpo_step, " in done.stderr and "simulation" not in done.stderr
