import gc
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from appliance.errors import TaskError
from appliance.grading.grader import Grader
from appliance.recipe.schema import SandboxConfig
from appliance.sandbox.create import temporary_runtime
from appliance.sandbox.runtimes import kept_installs
from tests.support.tasks import BUGGY, FIXED, diff, make_task


@pytest.mark.parametrize("kind", ["bubblewrap", "podman", "process"])
async def test_a_planted_bug_leaves_no_way_to_the_fix(any_runtime, tmp_path):
    task = make_task(tmp_path, setup_patch=diff(FIXED, BUGGY), install_command="touch made", keep_install=True)
    (task.repo_path / "maths.py").write_text(FIXED)
    async with any_runtime.open(task) as sandbox:
        assert await sandbox.read_text("maths.py") == BUGGY
        look = "ls; git cat-file --batch-all-objects --batch; cat /.appliance/repository/*.py"
        assert "made" in (seen := (await sandbox.run(look)).output) and "len(numbers)" not in seen
    grader = Grader(any_runtime)
    assert [(await grader.grade_patch(task, each.encode())).reward for each in ("", task.patch)] == [0, 1]
    with pytest.raises(TaskError, match="setup_patch of mean-1 does not apply"):
        await grader.grade(replace(task, setup_patch=task.patch), [])


async def test_a_kept_install_lasts_until_the_repository_changes(state, bwrap, tmp_path):
    task = make_task(tmp_path, install_command="date +%N >stamp", keep_install=True)

    async def stamp(task):
        async with temporary_runtime(SandboxConfig(), print) as runtime, runtime.open(task) as sandbox:
            return await sandbox.read_text("stamp")

    first = await stamp(task)
    assert await stamp(task) == first != await stamp(replace(task, keep_install=False))
    (task.repo_path / "new.py").touch()
    assert await stamp(task) != first


async def test_the_oldest_kept_installs_are_evicted_unless_in_use(state, bwrap, tmp_path, monkeypatch):
    monkeypatch.setattr(kept_installs, "_MAX_KEPT", 2)
    task = make_task(tmp_path, keep_install=True)

    @asynccontextmanager
    async def using(task, name):
        task = replace(task, install_command=f"touch {name}.mark")
        async with temporary_runtime(SandboxConfig(), print) as runtime, runtime.open(task):
            yield

    async with using(task, "busy"):
        for name in ("reused", "old", "reused", "new"):
            async with using(task, name):
                pass
            gc.collect()
        assert sorted(mark.stem for mark in state.glob("cache/installed-*/repo/*.mark")) == ["busy", "new", "reused"]
