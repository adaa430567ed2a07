"""The keys that choose tasks, on synthetic rows."""

import pytest

from appliance.cli.recipes import check_recipe
from appliance.errors import UserError
from appliance.recipe.loading import dump_recipe, load_recipe
from appliance.tasks.splits import task_sets
from tests.tasks.synthetic import jsonl, swe_row, write

ROWS = [swe_row(repo, number) for repo in ("getmoto/moto", "Project-MONAI/MONAI") for number in range(20)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    splits = {"my/set/train.jsonl": jsonl(ROWS[:3]), "my/set/validation.jsonl": jsonl(ROWS[3:5])}
    return write(tmp_path, splits | {"all.jsonl": jsonl(ROWS), "reversed.jsonl": jsonl(reversed(ROWS))})


def recipe(*words):
    return load_recipe("starter", ["tasks.source=all.jsonl", *words])


def ids(tasks):
    return {task.id for task in tasks}


def test_a_hub_id_stays_as_it_is_unless_it_is_a_path(folder):
    assert recipe("tasks.source=SWE-Gym/SWE-Gym").tasks.source == "SWE-Gym/SWE-Gym"
    for path in ("my/set", "my/absent.jsonl", "./my/absent", "absent"):
        assert recipe(f"tasks.source={path}").tasks.source == str(folder / path)


def test_a_filter_that_matches_only_in_another_split_is_no_typo(folder):
    rows = [row | {"split": split} for row, split in zip(ROWS, ["train", "test", "unseen"], strict=False)]
    write(folder, {"all.jsonl": jsonl(rows)})
    names = ",".join(row["instance_id"] for row in rows)
    notes = task_sets(recipe(f"tasks.include={names},typo")).notes
    assert "In tasks.include, no task's id or repository matches: typo." in notes


def test_filters_match_ids_and_repositories_and_survive_being_saved(folder):
    chosen = recipe("tasks.include=project-monai/*, getmoto__moto-7", 'tasks.exclude=["*-1?", "typo"]')
    sets = task_sets(chosen)
    assert ids(sets.train) == {"getmoto__moto-7", *(f"Project-MONAI__MONAI-{number}" for number in range(10))}
    assert "In tasks.exclude, no task's id or repository matches: typo." in sets.notes
    (folder / "saved.toml").write_text(dump_recipe(chosen))
    assert load_recipe("saved.toml") == chosen


def test_the_held_out_tasks_depend_only_on_their_own_seed():
    sets = task_sets(recipe("tasks.held_out=8"))
    assert (len(sets.train), len(sets.held_out), sets.notes) == (32, 8, [])
    assert not ids(sets.train) & ids(sets.held_out)
    for other in ("train.seed=5", "tasks.source=reversed.jsonl", "tasks.limit=3", "eval.split=train"):
        assert ids(task_sets(recipe("tasks.held_out=8", other)).held_out) == ids(sets.held_out)
    assert ids(task_sets(recipe("tasks.held_out=8", "tasks.held_out_seed=1")).held_out) != ids(sets.held_out)
    assert task_sets(recipe("tasks.held_out=8", "eval.enabled=false")).train == sets.train


def test_a_missing_evaluation_split_names_those_that_exist():
    sets = task_sets(recipe("tasks.source=my/set"))
    assert not sets.held_out and "The splits are: train, validation." in sets.notes[0]
    assert len(task_sets(recipe("tasks.source=my/set", "eval.split=validation")).held_out) == 2
    sets = task_sets(recipe("eval.source=my/set/validation.jsonl"))
    assert not sets.held_out and "2 of the evaluation's tasks are also trained on" in sets.notes[0]


def test_rows_that_are_set_aside_are_counted_in_the_notes(folder):
    write(folder, {"all.jsonl": jsonl([*ROWS, swe_row("some/lib")])})
    (note,) = check_recipe(recipe("eval.enabled=false"))
    assert note.startswith("Set aside 1 of the rows") and "line 41 (some__lib-1)" in note


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("tasks.source=my/set tasks.split=dev", "one of: train, validation"),
        ("eval.source=my/set", "(?s)eval.split = 'test'.*one of: train, validation"),
        ("tasks.include=moto", "such as getmoto/moto"),
        ("tasks.held_out=40", "leaves none of the 40"),
        ("tasks.held_out=2 eval.source=my/set", "both say what is evaluated"),
        ("tasks.revision=main", "has no revision"),
        ("eval.revision=main", "eval.source"),
        ("tasks.source=org/set eval.source=absent.jsonl", "absent.jsonl"),
        ("tasks.source=absent.jsonl eval.source=org/set", "absent.jsonl"),
        ("tasks.source=org/set tasks.format=swegym", "'swe-gym'"),
    ],
)
def test_a_mistake_is_found_before_the_run_starts(words, expected):
    with pytest.raises(UserError, match=expected):
        check_recipe(recipe(*words.split()))
