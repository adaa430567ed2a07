import asyncio
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from appliance.errors import SandboxError
from appliance.recipe.schema import SandboxConfig
from appliance.sandbox.create import temporary_runtime
from appliance.sandbox.scratch import scratch_folder
from appliance.utils.paths import PACKAGE
from tests.support.commands import appliance
from tests.support.runtimes import ISOLATING
from tests.support.tasks import BUGGY, FIXED, make_task


@pytest.mark.parametrize("kind", ISOLATING)
async def test_a_server_on_the_host_is_out_of_reach(any_runtime, tmp_path):
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0) as server:
        address = server.sockets[0].getsockname()
        (await asyncio.open_connection(*address))[1].close()
        async with any_runtime.open(make_task(tmp_path)) as sandbox:
            done = await sandbox.run(f'python -c "import socket; socket.create_connection({address}, 5)"')
    assert "ConnectionRefusedError" in done.output


@pytest.mark.parametrize("kind", ISOLATING)
async def test_the_hosts_files_are_absent_and_the_system_is_read_only(kind, any_runtime, state, tmp_path):
    refusal = "Permission denied" if kind == "landlock" else "Read-only"
    async with any_runtime.open(make_task(tmp_path)) as sandbox:
        for path in (tmp_path, state, PACKAGE, *Path.home().iterdir()):
            assert (await sandbox.run(f"test -e '{path}'")).exit_code == 1, path
        for folder in ("/usr/lib", "/opt/env", "/.appliance/kit"):
            assert refusal in (await sandbox.run(f"touch {folder}/appliance-test")).output
        assert (await sandbox.run("python -c 'import appliance'")).exit_code == 1


@pytest.mark.parametrize("kind", ISOLATING)
async def test_a_command_cannot_end_or_impersonate_the_guest(any_runtime, tmp_path):
    async with any_runtime.open(make_task(tmp_path)) as sandbox:
        done = await sandbox.run("kill -9 $PPID; kill -INT $PPID; echo forged > /proc/$PPID/fd/1")
        assert "Permission denied" in done.output
        assert (await sandbox.run("echo alive")).output == "alive\n"


async def test_written_files_count_as_memory(runtime, tmp_path):
    async with runtime.open(make_task(tmp_path)) as sandbox:
        assert (await sandbox.run("head -c 400M /dev/zero > big; sleep 100")).limit == "memory"


@pytest.mark.parametrize("top", ["repo", ".", None])
async def test_history_ignored_files_and_the_task_file_are_left_out(runtime, tmp_path, top):
    task, repo = make_task(tmp_path), tmp_path / "repo"
    (repo / ".gitignore").write_text(".env\n")
    (repo / ".env").write_text("SECRET=1")
    commit = "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm bug"
    if top:
        subprocess.run(commit, shell=True, cwd=tmp_path / top, check=True)
    (repo / "maths.py").write_text(FIXED)
    (repo / "tasks.jsonl").write_text("the fix")
    task = replace(task, file=repo / "tasks.jsonl")
    for base_commit, source in (("", FIXED), ("HEAD", BUGGY if top else FIXED)):
        async with runtime.open(replace(task, base_commit=base_commit)) as sandbox:
            assert (await sandbox.run("ls -A")).output.split() == [".git", ".gitignore", "maths.py"]
            assert await sandbox.read_text("maths.py") == source
            assert (await sandbox.run("git log --all --format=%s; git status --short")).output == "Start\n"


@pytest.fixture
def without_namespaces(state, bwrap, tmp_path, monkeypatch):
    """A PATH with git and the real bubblewrap, inside a namespace that may create no others."""
    outer = f"{bwrap} --unshare-user --disable-userns --dev-bind / / {bwrap}"
    (tmp_path / "bwrap").write_text(f'#!/bin/sh\nexec {outer} "$@"\n')
    (tmp_path / "bwrap").chmod(0o755)
    (tmp_path / "git").symlink_to(shutil.which("git"))
    return str(tmp_path)


async def test_where_nothing_isolates_the_opt_ins_are_offered_and_not_taken(without_namespaces, monkeypatch):
    Path(without_namespaces, "proot").symlink_to(shutil.which("proot") or "/bin/true")
    monkeypatch.setenv("PATH", without_namespaces)
    monkeypatch.setattr("appliance.sandbox.runtimes.landlock.abi_version", lambda: 5)
    causes = "user namespaces.*docker: It is not.*landlock: It (needs version 6|runs only on)"
    with pytest.raises(SandboxError, match=f'(?s){causes}.*Fix: .*proot.* = "process"'):
        async with temporary_runtime(SandboxConfig(), print):
            pass


@pytest.mark.parametrize("kind", ["landlock"])
async def test_without_namespaces_auto_takes_landlock(sandbox_table, without_namespaces, monkeypatch):
    for name in ("proot", "cp", "mv", "find", "chown"):
        Path(without_namespaces, name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", without_namespaces)
    async with temporary_runtime(SandboxConfig(), print) as runtime:
        assert runtime.name == "landlock"


@pytest.mark.parametrize("kind", ["apptainer"])
def test_auto_takes_the_next_runtime_and_doctor_says_why(sandbox_table, without_namespaces, monkeypatch):
    monkeypatch.setenv("PATH", without_namespaces, prepend=":")
    said = appliance("doctor", check=False).stdout
    assert "`auto` picks apptainer" in said and "bubblewrap: user namespaces are" in said


def test_a_killed_commands_scratch_folder_is_cleared_and_a_live_ones_is_not(state):
    (left := state / "scratch/left").mkdir(parents=True)
    with scratch_folder() as first, scratch_folder():
        assert first.exists() and not left.exists()
