"""A damaged store gets a clear error, and costs no other run."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

from appliance.cli.status import runs, status
from appliance.errors import UserError
from appliance.evaluation.folder import EvalDescription, open_evaluation
from appliance.recipe.loading import load_recipe
from appliance.records import Task
from appliance.store.reader import Reader
from appliance.supervisor.launch import start_run
from tests.support.stores import add_trained, stored_run


def run_with_a_step(name):
    folder, store = stored_run(name)
    add_trained(store, 1, Task("t", ""))
    store.close()
    return folder


def wipe_page(folder, table):
    with closing(sqlite3.connect(folder.store)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
        (size,) = db.execute("PRAGMA page_size").fetchone()
    with folder.store.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)


def execute(folder, statement):
    with closing(sqlite3.connect(folder.store)) as db:
        db.executescript(statement)


DAMAGE = {
    "the page of the facts": lambda folder: wipe_page(folder, "run"),
    "the page of the steps": lambda folder: wipe_page(folder, "steps"),
    "the page of the episodes": lambda folder: wipe_page(folder, "episodes"),
    "cut short": lambda folder: os.truncate(folder.store, folder.store.stat().st_size // 3),
    "empty": lambda folder: os.truncate(folder.store, 0),
    "a lost table": lambda folder: execute(folder, "DROP TABLE groups"),
    "half a value": lambda folder: execute(folder, "UPDATE steps SET metrics = '{\"lo'"),
    "bytes in a text": lambda folder: execute(folder, "UPDATE run SET value = CAST(x'ff' AS TEXT)"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_error_names_the_store_and_the_other_runs_are_listed(state, damage, capsys):
    run_with_a_step("sound")
    DAMAGE[damage](folder := run_with_a_step("broken"))
    with pytest.raises(UserError, match=r"broken/run\.sqlite(?s:.*)Restore it"):
        status("broken")
    runs(as_json=True)
    said = capsys.readouterr()
    listed = [each["name"] for each in json.loads(said.out)]
    assert "sound" in listed and ("broken" in listed or str(folder.store) in said.err)


def test_nothing_is_written_to_a_store_whose_damage_no_summary_meets(state):
    wipe_page(folder := run_with_a_step("run"), "turns")
    before = folder.store.read_bytes()
    with pytest.raises(UserError, match="is damaged"):
        start_run(folder, load_recipe("starter"))
    with (
        pytest.raises(UserError, match="is damaged"),
        open_evaluation(folder, EvalDescription("m", {}, [], 1), {}, None),
    ):
        pass
    assert folder.store.read_bytes() == before


def test_a_mistake_in_a_query_is_not_called_damage(state):
    with pytest.raises(sqlite3.OperationalError), Reader(run_with_a_step("run")) as reader:
        reader.db.execute("SELECT nothing FROM steps")
