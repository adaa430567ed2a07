import pytest

from appliance.errors import UserError
from appliance.records import Task
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.rewind import rewind, used_tasks
from appliance.store.writer import Writer
from tests.support.stores import add_group


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "odd ?#% name").mkdir()
    return RunFolder(tmp_path / "odd ?#% name")


def test_a_rewind_keeps_finished_groups_and_voids_what_used_lost_weights(folder):
    store = Writer(folder.store)
    store.add_step(1, [add_group(store, "trained")], {}, 0, 0)
    kept = add_group(store, "kept", version=1, newest=1)
    store.add_step(2, [add_group(store, "lost step", version=1, newest=1)], {}, 0, 0)
    add_group(store, "lost weights", version=1, newest=2)
    add_group(store, "removed task")
    store.begin_group("train", Task("in flight", ""), 0, 1)
    tasks = {name: Task(name, "") for name in ("trained", "kept", "lost step", "lost weights", "in flight")}
    (ready,) = rewind(store, 1, tasks)
    assert (ready.id, ready.version, ready.episodes) == (kept.id, 1, kept.episodes)
    assert used_tasks(store) == {(0, "trained"), (0, "kept")}
    with Reader(folder) as reader:
        assert [(step.step, step.tasks) for step in reader.steps()] == [(1, ["trained"])]
        assert {each.task for each in reader.episodes(0) if each.voided} == {
            "lost step",
            "lost weights",
            "removed task",
        }


def test_any_text_is_stored_as_text(folder):
    add_group(Writer(folder.store), "'); DROP TABLE steps; --", text="\0 \udcff")
    with Reader(folder) as reader:
        (first, _) = reader.episodes(0, task="'); DROP TABLE steps; --")
        assert reader.body(first.id).patch == reader.turns(first.id)[0].reply == "\0 ?" and reader.steps() == []


def test_a_newer_format_and_a_damaged_store_are_refused(folder):
    store = Writer(folder.store)
    store.db.execute("PRAGMA user_version = 99")
    store.close()
    for opener in (lambda: Reader(folder), lambda: Writer(folder.store)):
        with pytest.raises(UserError, match="format 99"):
            opener()
    folder.store.write_text("damaged" * 100)
    with pytest.raises(UserError, match="does not open"):
        Reader(folder)


def test_a_reused_process_id_is_not_taken_for_the_supervisor(folder):
    store = Writer(folder.store)
    store.begin_run({}, 1)
    with Reader(folder) as reader:
        assert reader.run().state == "starting" and reader.run().pid
        store.set(pid_started="another boot/1")
        assert (reader.run().state, reader.run().pid) == ("failed", None)
