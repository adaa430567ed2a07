"""What is taken from an agent's sandbox to be graded."""

import pytest

from appliance.grading.grader import Grader, note_left_out
from appliance.sandbox import client
from tests.support.tasks import FIXED, diff, make_task

FIX = "sed -i 's|/ 2|/ len(numbers)|' maths.py"


async def captured(runtime, task, command):
    async with runtime.open(task) as sandbox:
        done = await sandbox.run(command)
        assert not done.exit_code, done.output
        work = await Grader(runtime).capture(task, sandbox)
    return [change.path for change in work.changes], work


@pytest.mark.parametrize("touch", ["sed -i s/z/y/ data/*", "chmod -R u+w .", "cp -r data /tmp; cp /tmp/data/* data"])
async def test_files_that_are_only_touched_take_no_room(runtime, tmp_path, touch):
    task = make_task(tmp_path)
    (tmp_path / "repo/data").mkdir()
    for name in "abc":
        (tmp_path / "repo/data" / name).write_bytes(b"1,2\n" * (client.MAX_CHANGE_BYTES // 11))
    paths, work = await captured(runtime, task, f"{touch}; {FIX}")
    assert (paths, work.left_out) == (["maths.py"], [])


@pytest.mark.parametrize(
    ("stray", "first_left_out"),
    [
        ("head -c 40M /dev/zero >big.lock", "big.lock"),
        ("head -c 20M /dev/zero >a.bin; head -c 21M /dev/zero >b.bin", "b.bin"),
        ("mkdir node_modules; cd node_modules; seq 10000 20100 | xargs touch; cd ..", "node_modules/19998"),
    ],
    ids=["large", "several", "many"],
)
async def test_stray_files_do_not_void_a_fix(runtime, tmp_path, stray, first_left_out):
    paths, work = await captured(runtime, make_task(tmp_path), f"{stray}; {FIX}; echo 'x = 1' >zeta.py")
    assert {"maths.py", "zeta.py"} <= set(paths) and work.left_out[0] == first_left_out


async def test_the_verdict_says_what_was_left_out(runtime, tmp_path):
    task = make_task(tmp_path)
    _, work = await captured(runtime, task, f"head -c 40M /dev/zero >big.lock; {FIX}")
    verdict = note_left_out(await Grader(runtime).grade(task, work.changes), work.left_out)
    assert (verdict.reward, verdict.flags) == (1, ("files_left_out",)) and "big.lock" in verdict.output


async def test_an_ignored_file_counts_if_the_fix_needs_it(runtime, tmp_path):
    task = make_task(tmp_path, patch=diff("", "{}\n", "tables/gold.json") + diff("", FIXED, "other.py"))
    (tmp_path / "repo/.gitignore").write_text("lib/\nbuild/\n*.json\n*.log\n")
    work = """mkdir -p lib tables build/lib; echo 'from lib.count import count' >>maths.py; touch lib/__init__.py
    echo 'count = open("sizes.json")' >lib/count.py; touch sizes.json tables/mine.json
    touch lib/unused.py run.log report.json; cp maths.py lib/count.py build/lib"""
    paths, _ = await captured(runtime, task, work)
    assert paths == ["lib/__init__.py", "lib/count.py", "maths.py", "sizes.json", "tables/mine.json"]


@pytest.mark.parametrize(
    "need",
    ["""echo 'open(f"locales/{lang}.json")' >>maths.py""", "echo '!locales/*' >>.gitignore"],
    ids=["kind", "rule"],
)
async def test_it_also_counts_if_the_fix_names_its_kind_or_stops_ignoring_it(runtime, tmp_path, need):
    task = make_task(tmp_path)
    (tmp_path / "repo/.gitignore").write_text("*.json\n")
    work = f"mkdir locales out; touch locales/en.json out/report.json new.py; echo new.py >>.gitignore; {need}"
    paths, _ = await captured(runtime, task, work)
    assert set(paths) - {"maths.py"} == {".gitignore", "locales/en.json", "new.py"}
