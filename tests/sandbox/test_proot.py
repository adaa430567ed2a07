"""Plain proot, which is an opt-in. The shared tests run its code through the runtime landlock."""

import pytest

from appliance.sandbox.create import isolation_warning
from tests.support.tasks import BUGGY, FIXED, changes_in, make_task


def test_only_plain_proot_has_a_warning():
    assert "network" in isolation_warning("proot")
    assert isolation_warning("auto") == isolation_warning("landlock") == ""


@pytest.mark.parametrize("kind", ["proot"])
async def test_it_runs_tasks_with_an_image_and_without(any_runtime, image_task, tmp_path):
    for path, task in (("maths.py", make_task(tmp_path)), ("src/maths.py", image_task)):
        async with any_runtime.open(task) as sandbox:
            assert (await sandbox.run(f"cat {path}")).output == BUGGY
            await sandbox.write_text(path, FIXED)
            assert [change.path for change in await changes_in(sandbox)] == [path]
