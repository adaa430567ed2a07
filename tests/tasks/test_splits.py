"""Trained tasks are never held out, and no row is dropped in silence."""

import pytest

from appliance.errors import UserError
from appliance.evaluation.trained import trained_among
from appliance.recipe.loading import load_recipe
from appliance.records import Task
from appliance.store.rewind import rewind
from appliance.store.warm_start import WarmStartFolder
from appliance.store.writer import Writer
from appliance.tasks.held_out import trained_tasks
from appliance.tasks.splits import evaluation_tasks, task_sets
from tests.support.stores import add_group, add_trained, stored_run
from tests.support.tasks import diff, row, write_rows


@pytest.fixture
def source(state, tmp_path):
    """Writes a task file. Each row is a split, or its columns. Returns the file."""

    def write(*rows, place="."):
        (folder := tmp_path / place).mkdir(exist_ok=True)
        columns = [each if isinstance(each, dict) else {"split": each} for each in rows]
        return write_rows(folder, [row(folder, **bug(n) | each) for n, each in enumerate(columns)])

    return write


def bug(n):
    return {"instance_id": f"t{n}", "problem_statement": f"Bug {n} is back.", "patch": diff("", f"fix {n}\n", "fix")}


def recipe(file, *words):
    return load_recipe("starter", [f"tasks.source={file}", *words])


def ids(tasks):
    return [task.id for task in tasks]


def trained_run(file, *words):
    """A run that has trained on all of its training tasks."""
    folder, store = stored_run("run", f"tasks.source={file}", *words)
    add_trained(store, 1, *task_sets(recipe(file, *words)).train)
    return folder, store


@pytest.mark.parametrize("words", [["tasks.held_out=7"], ["tasks.held_out=7", "tasks.held_out_seed=3"]])
def test_holding_out_more_or_others_takes_none_that_was_trained_on(source, words):
    file = source(*["train"] * 10)
    folder, _ = trained_run(file, "tasks.held_out=4")
    never_trained = set(ids(task_sets(recipe(file, "tasks.held_out=4")).held_out))
    chosen, _ = evaluation_tasks(later := recipe(file, *words))
    sets = task_sets(later, trained_tasks(folder))
    assert set(ids(sets.held_out)) == never_trained & set(ids(chosen)) != set()
    assert f"They are not held out, which leaves {len(sets.held_out)}." in sets.notes[0]
    assert trained_among(chosen, later, folder).left_out.keys() == set(ids(chosen)) - never_trained


@pytest.mark.parametrize(
    "moved",
    [
        pytest.param({}, id="its split is edited"),
        pytest.param({"problem_statement": "In other words."}, id="and it is reworded"),
        pytest.param({"instance_id": "new"}, id="and it is renamed"),
        pytest.param({"instance_id": "new", "problem_statement": "In other words."}, id="and only its fix stays"),
    ],
)
def test_a_trained_task_that_moves_to_the_held_out_split_is_left_out(source, moved):
    folder, _ = trained_run(source("train", "train", "test"))
    file = source("train", {"split": "test"} | moved, "test")
    assert ids(task_sets(recipe(file), trained_tasks(folder)).held_out) == ["t2"]


def test_the_history_has_the_warm_start_and_an_older_releases_steps_but_no_voided_ones(source):
    folder, store = trained_run(source("train", "test"))
    store.db.executescript("DROP TABLE trained_tasks")
    assert trained_tasks(folder) == [Task("t0", "")]
    store = Writer(folder.store)
    add_trained(store, 2, Task("t1", "Bug 1 is back."))
    rewind(store, 1, {})
    warm = WarmStartFolder(folder)
    for path in (warm.model, warm.path / "gold-1"):
        path.mkdir(parents=True)
    add_group(Writer(warm.path / "gold-1/run.sqlite"), "t2", kind="eval")
    file = source("test", "test", "test", "train")
    assert ids(task_sets(recipe(file), trained_tasks(folder)).held_out) == ["t1"]


@pytest.mark.parametrize("column", ["problem_statement", "patch"])
def test_a_held_out_task_that_repeats_a_training_task_is_left_out(source, column):
    sets = task_sets(recipe(source("train", "train", "test", {"split": "test", column: bug(1)[column]})))
    assert (ids(sets.train), ids(sets.held_out)) == (["t0", "t1"], ["t2"]) and "such as t3 and t1" in sets.notes[0]


def test_other_bugs_stay_held_out_though_they_share_an_id_or_a_commit(source):
    commit = {"base_commit": "abc", "repo": "a/lib"}
    others = [bug(n + 10) | {"instance_id": f"t{n}", "split": "test"} for n in range(2)]
    eval_source = source(*others, bug(12) | commit | {"split": "test"}, place="other")
    file = source("train", "train", "train", commit)
    assert ids(task_sets(recipe(file, f"eval.source={eval_source}")).held_out) == ["t0", "t1", "t12"]


def test_eval_scores_training_tasks_only_if_their_split_is_named(source):
    file, copy = source("train", "train", "test"), source("train", "train", place="copy")
    folder, _ = trained_run(file)

    def among(*words):
        chosen = recipe(file, "eval.enabled=false", *words)
        return trained_among(evaluation_tasks(chosen)[0], chosen, folder)

    with pytest.raises(UserError, match="None of the 2 tasks is held out"):
        among(f"eval.source={copy}")
    for found in (among("eval.split=train"), among(f"eval.source={copy}", "eval.split=train")):
        assert (found.left_out, len(found.overlap)) == ({}, 2) and "no held-out score" in found.notes[0]
    # Many data sets have only a `train` split, also those that are used for evaluation.
    mixed = source("train", bug(9), place="mixed")
    assert list(among(f"eval.source={mixed}", "eval.split=train").left_out) == ["t0"]


@pytest.mark.parametrize("words", [[], ["tasks.held_out=1"], ["eval.source={file}"]], ids=str)
def test_rows_of_other_splits_are_counted(source, words):
    file = source("train", "train", "test", "validation", "dev", "validation")
    chosen = recipe(file, *(word.format(file=file) for word in words))
    counted = f"3 of the rows of {file} are in another split, and are not used: 2 in 'validation', 1 in 'dev'."
    for notes in (task_sets(chosen).notes, evaluation_tasks(chosen)[1]):
        assert [note.startswith(counted) for note in notes] == [True]


def test_files_of_other_splits_are_named(source, tmp_path):
    for n, name in enumerate(("train", "test", "validation")):
        source(bug(n), place="set").rename(tmp_path / f"set/{name}.jsonl")
    (note,) = task_sets(recipe(tmp_path / "set")).notes
    assert "are not used: validation." in note
