from dataclasses import replace

import pytest

from appliance.recipe.loading import load_recipe
from appliance.records import Task
from appliance.tasks.overlap import Overlap, overlap_notes, overlaps
from appliance.tasks.splits import task_sets
from tests.support.commands import coin_recipe
from tests.tasks.synthetic import git_diff


def task(n, **changes):
    made = Task(
        f"t{n}", f"Function {n} is wrong.", git_diff("lib.py", f"x{n}", "y"), repo="a/lib", base_commit=f"{n:040x}"
    )
    return replace(made, **changes)


TRAIN = [task(n) for n in range(20)]
MOVED = git_diff("lib.py", "x3", "y").replace("@@ -1 +1 @@", "@@ -7 +7 @@ def f():").partition("\n")[2]


@pytest.mark.parametrize(
    ("changes", "same"),
    [
        ({"problem": "\nfunction 3\r\nis  wrong. "}, "problem statement"),
        ({"patch": MOVED.replace("\n", "\r\n")}, "fix"),
        ({"repo": "Fork/Lib", "base_commit": TRAIN[3].base_commit}, "repository and commit"),
    ],
)
def test_a_task_is_known_under_another_id(changes, same):
    found = overlaps(TRAIN, [task(99, **changes), task(100), task(5)])
    assert found == [Overlap("t5", "t5", "id"), Overlap("t99", "t3", same)]
    assert overlap_notes(found) == [
        "2 of the evaluation's tasks are also trained on: 1 with the same id, such as t5; "
        f"1 with the same {same}, such as t99 and t3."
    ]


def test_a_whole_set_under_other_ids_is_found():
    for train in (TRAIN[:1], TRAIN):
        assert len(overlaps(train, [replace(each, id=f"other-{each.id}") for each in train])) == len(train)


def test_tasks_that_are_only_alike_do_not_overlap():
    alike = [
        task(90, patch=git_diff("other.py", "x3", "y")),
        task(91, repo="a/other", base_commit=TRAIN[3].base_commit),
        task(92, base_commit=TRAIN[3].base_commit, setup_patch=git_diff("lib.py")),
        task(93, patch="", base_commit=""),
    ]
    assert overlaps([*TRAIN, task(21, patch="", base_commit="")], alike) == []


def test_the_starter_and_tasks_that_all_share_their_text_raise_no_alarm(state, tmp_path):
    for name in ("starter", str(coin_recipe(tmp_path, "a/model", tasks=1))):
        sets = task_sets(load_recipe(name))
        assert sets.held_out and not sets.notes
