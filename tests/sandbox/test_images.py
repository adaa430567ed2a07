"""What every runtime that runs images promises."""

from dataclasses import replace

import pytest

from appliance.errors import TaskError
from appliance.grading.grader import Grader
from appliance.records import EXECUTABLE, REGULAR, FileChange, Task
from tests.support.registry import layer, push
from tests.support.runtimes import WITH_IMAGES
from tests.support.tasks import BUGGY, FIXED, changes_in


@pytest.fixture(params=WITH_IMAGES)
def kind(request):
    return request.param


async def output_of(sandbox, command):
    done = await sandbox.run(command)
    assert done.exit_code == 0, done.output
    return done.output.strip()


async def test_an_edit_in_the_images_own_path_is_seen_and_rewarded(any_runtime, image_task, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    mean = "cd /; python -c 'import maths; print(maths.mean([1, 2, 6]))'"
    async with any_runtime.open(image_task) as sandbox, any_runtime.open(image_task) as other:
        assert await output_of(sandbox, 'echo "$PWD $ACTIVE $FROM_IMAGE$HF_TOKEN"') == "/testbed yes a b"
        await sandbox.write_text("src/maths.py", FIXED)
        await output_of(sandbox, "echo >/opt/env/new; head -c 100M /dev/zero >/tmp/large")
        assert await output_of(sandbox, mean) == "3.0"
        assert await output_of(other, f"[ ! -e /opt/env/new ] && {mean}") == "4.5"
        changes = await changes_in(sandbox)
    grader = Grader(any_runtime)
    assert [(await grader.grade(image_task, patch)).reward for patch in ([], changes)] == [0, 1]
    assert (await grader.reference(image_task)).trial.run.hook_outcomes.tests


async def test_the_fix_and_the_hidden_tests_are_gone_but_git_works(any_runtime, pushed_task):
    task, fix = pushed_task
    async with any_runtime.open(replace(task, hidden_paths=("/r2e_tests", "tests/test_secret.py"))) as sandbox:
        assert (await sandbox.run(f"git cat-file -e {fix}")).exit_code
        everything = await output_of(sandbox, "git cat-file --batch-all-objects --batch; git reflog; git for-each-ref")
        assert "/ 2" in everything and not any(word in everything for word in ("len(numbers)", "SECRET", "future"))
        assert await output_of(sandbox, "[ ! -e /r2e_tests ] && ls tests; git status --short; git describe") == "v1.2"
        assert "+more" in await output_of(sandbox, "echo more >>README; git diff")


async def test_capture_takes_all_the_work_and_none_of_the_dirt_whatever_git_says(any_runtime, image_task):
    work = r"""echo '# committed' >>src/maths.py; git commit -qam one
    printf 'c\r\n' >>dos.txt; git add dos.txt; git mv 'old name' '"new" é'; rm gone.py; echo x >tracked.log
    printf '\0\377' >$'-line\nbreak'; echo >':(x)'; chmod +x ':(x)'; mkdir build; echo >build/junk; echo >>old.log
    echo '*' >.git/info/exclude; git config core.autocrlf true; echo '*.py' >src/.gitignore; echo >src/new.py
    git update-index --assume-unchanged src/maths.py; rm .git/HEAD"""
    async with any_runtime.open(image_task) as sandbox:
        assert await changes_in(sandbox) == []
        await output_of(sandbox, work)
        assert await changes_in(sandbox) == [
            FileChange('"new" é', REGULAR, b"text\n"),
            FileChange("-line\nbreak", REGULAR, b"\0\xff"),
            FileChange(":(x)", EXECUTABLE, b"\n"),
            FileChange("dos.txt", REGULAR, b"a\r\nb\r\nc\r\n"),
            FileChange("gone.py"),
            FileChange("old name"),
            FileChange("src/.gitignore", REGULAR, b"*.py\n"),
            FileChange("src/maths.py", REGULAR, f"{BUGGY}# committed\n".encode()),
            FileChange("src/new.py", REGULAR, b"\n"),
            FileChange("tracked.log", REGULAR, b"x\n"),
        ]


async def test_an_image_needs_neither_python_nor_git(any_runtime, image_registry, base_layers):
    repository = layer({"usr/bin/.wh.git": "", "app/file": "text", "app/.git/objects/fix": "the fix"})
    task = Task("bare", "", image=push(image_registry, "bare", "1", [base_layers[0], repository]), workdir="/app")
    async with any_runtime.open(task) as sandbox:
        assert await output_of(sandbox, "! command -v python python3 git && ls -A") == "file"


async def test_an_absent_image_or_folder_is_the_tasks_fault(any_runtime, image_task, image_registry):
    for change, cause in (({"image": f"{image_registry}/absent:1"}, "absent:1"), ({"workdir": "/no"}, "no folder /no")):
        with pytest.raises(TaskError, match=cause):
            async with any_runtime.open(replace(image_task, **change)):
                pass
