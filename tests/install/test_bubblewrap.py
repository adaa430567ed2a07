import os
import platform
import subprocess
from pathlib import Path

import pytest

from appliance.errors import InfraError
from appliance.install.bubblewrap import ensure_bubblewrap, find_bubblewrap
from appliance.utils.commands import CommandFailed, run_command
from tests.install.mirror import Mirror, link_programs, script

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the conda-forge build is for x86_64")
PACKAGE = "linux-64/bubblewrap-0.11.1-h008f793_0.conda"


def quiet(detail: str, done: int = 0, total: int = 0) -> None:
    pass


@pytest.fixture
def programs(tmp_path, monkeypatch) -> Path:
    """The whole PATH of a machine with no bubblewrap and no package manager."""
    folder = link_programs(tmp_path / "bin", "env", "true", "cp")
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("APPLIANCE_HOME", str(tmp_path / "state folder"))
    return folder


@pytest.fixture
def channel(tmp_path, monkeypatch):
    with Mirror(tmp_path / "channel") as mirror:
        monkeypatch.setenv("APPLIANCE_CONDA_FORGE", mirror.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield mirror


def stand_in_apt(programs: Path, offered: str, update_status: int = 0) -> Path:
    """The real apt would change the machine that runs the tests. Returns the log of its calls."""
    log = programs.parent / "calls"
    packaged = script(programs.parent / "packaged", f"echo bubblewrap {offered}")
    script(programs / "apt-cache", f"echo '  Installed: (none)'; echo '  Candidate: {offered}-1~deb12u1'")
    script(
        programs / "apt-get",
        f'echo "apt-get $1" >>"{log}"; [ "$1" = update ] && exit {update_status}; cp "{packaged}" "{programs}/bwrap"',
    )
    script(programs / "sudo", f'echo "sudo $1" >>"{log}"; shift; exec "$@"')
    return log


@pytest.mark.parametrize(
    ("body", "fits"),
    [
        ("echo bubblewrap 0.8.0", False),
        ("echo bubblewrap 0.10.0", False),
        ("echo bubblewrap 0.11.0", True),
        ("echo bubblewrap 1.0.0", True),
        ("echo 'error while loading shared libraries' >&2; exit 127", False),
    ],
)
def test_only_a_version_with_overlays_is_found(programs, body, fits):
    program = script(programs / "bwrap", body)
    assert find_bubblewrap() == (program if fits else None)


def test_an_old_version_does_not_hide_a_new_one_later_on_path(programs, tmp_path, monkeypatch):
    script(programs / "bwrap", "echo bubblewrap 0.9.0")
    new = script(tmp_path / "later/bwrap", "echo bubblewrap 0.12.0")
    monkeypatch.setenv("PATH", f"{programs}:{new.parent}")
    assert ensure_bubblewrap(quiet) == new


@needs_x86
def test_the_real_conda_forge_build_is_unpacked_and_has_overlays(programs, tmp_path):
    script(programs / "bwrap", "echo bubblewrap 0.8.0")
    reports = []
    program = ensure_bubblewrap(lambda detail, done=0, total=0: reports.append((done, total)))
    assert program.is_relative_to(tmp_path / "state folder")
    assert find_bubblewrap() == program
    assert reports[-1][0] == reports[-1][1] > 0

    lower = tmp_path / "lower"
    lower.mkdir()
    overlay = ["--overlay-src", lower, "--tmp-overlay", "/mnt"]
    inside = ["/bin/sh", "-c", "echo written >/mnt/new && read line </mnt/new && echo $line"]
    command = [program, "--unshare-user", "--ro-bind", "/", "/", *overlay, *inside]
    assert subprocess.check_output(command, timeout=60) == b"written\n"
    assert not list(lower.iterdir())


@pytest.mark.parametrize("user", [0, 1000])
@pytest.mark.parametrize("update_status", [0, 100])
def test_the_package_manager_comes_first(programs, channel, monkeypatch, user, update_status):
    log = stand_in_apt(programs, "0.12.0", update_status)
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert ensure_bubblewrap(quiet) == programs / "bwrap"
    assert ("sudo -n" in log.read_text()) == (user != 0)
    assert not channel.requests


def test_a_package_that_is_too_old_is_not_installed(programs, channel):
    log = stand_in_apt(programs, "0.9.0")
    with pytest.raises(InfraError, match=r"apt-get offers only bubblewrap 0\.9") as raised:
        ensure_bubblewrap(quiet)
    assert "install" not in log.read_text()
    assert "put bwrap on PATH" in raised.value.fix


def test_sudo_that_wants_a_password_is_not_used(programs, channel, monkeypatch):
    log = stand_in_apt(programs, "0.12.0")
    script(programs / "sudo", "exit 1")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(InfraError, match="asks for a password"):
        ensure_bubblewrap(quiet)
    assert not log.exists()


@needs_x86
def test_a_download_with_another_checksum_leaves_nothing(programs, channel, tmp_path):
    script(channel.folder / PACKAGE, "something else" * 10_000)
    with pytest.raises(InfraError, match="wrong digest"):
        ensure_bubblewrap(quiet)
    assert [path.name for path in (tmp_path / "state folder/tools").iterdir()] == ["bubblewrap.lock"]


def test_arm_without_a_package_is_told_what_to_do(programs, channel, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(InfraError, match=r"no pinned build for aarch64\.\nFix: Install bubblewrap 0\.11"):
        ensure_bubblewrap(quiet)


def test_an_installer_that_hangs_is_ended():
    with pytest.raises(CommandFailed, match=r"The installer did not finish within 0\.2 s"):
        run_command("The installer", ["sleep", "600"], seconds=0.2)


def test_a_failed_installer_is_quoted_without_passwords():
    with pytest.raises(CommandFailed) as raised:
        run_command("The installer", ["sh", "-c", "printf 'no https://me:secret@mirror/x'; exit 3"], seconds=60)
    assert raised.value.cause == "The installer failed with exit status 3.\n  no https://mirror/x"
