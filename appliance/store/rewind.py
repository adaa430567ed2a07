"""Bringing a store back to the step that a trainer restored. What came after stays viewable, but is voided."""

import sqlite3
from collections.abc import Iterable, Mapping

from appliance.records import Ending, Episode, Group, Task
from appliance.store.damage import stored_json
from appliance.store.reader import turns_of


def rewind(db: sqlite3.Connection, step: int, tasks: Mapping[str, Task]) -> list[Group]:
    """Returns the finished groups that are still to be trained, with no token from discarded weights."""
    with db:
        for table in ("steps", "evals"):
            db.execute(f"UPDATE {table} SET voided = 1 WHERE step > ?", (step,))
        db.execute("UPDATE groups SET voided = 1 WHERE step > ?1 OR newest > ?1 OR version > ?1", (step,))
    waiting = db.execute("SELECT * FROM groups WHERE state = 'ready' AND NOT voided").fetchall()
    void(db, [row["id"] for row in waiting if row["task"] not in tasks])
    return [
        Group(row["id"], tasks[row["task"]], row["epoch"], row["version"], _episodes(db, row["id"]))
        for row in waiting
        if row["task"] in tasks
    ]


def void(db: sqlite3.Connection, group_ids: Iterable[int]) -> None:
    with db:
        db.executemany("UPDATE groups SET voided = 1 WHERE id = ?", [(each,) for each in group_ids])


def used_tasks(db: sqlite3.Connection) -> set[tuple[int, str]]:
    """The epochs and tasks that need no new group. Those that failed or were cancelled come again."""
    query = (
        "SELECT epoch, task FROM groups WHERE kind = 'train' AND state IN ('ready', 'used', 'dropped') AND NOT voided"
    )
    return {(epoch, task) for epoch, task in db.execute(query)}


def latest_rewards(db: sqlite3.Connection) -> dict[str, list[float]]:
    """Those of each task's newest training group."""
    newest = (
        "SELECT max(id) FROM groups WHERE kind = 'train' AND state IN ('ready', 'used') AND NOT voided GROUP BY task"
    )
    query = "SELECT task, reward FROM groups g JOIN episodes ON g.id = group_id WHERE reward IS NOT NULL AND g.id IN"
    found: dict[str, list[float]] = {}
    for task, reward in db.execute(f"{query} ({newest})"):
        found.setdefault(task, []).append(reward)
    return found


def evaluated_steps(db: sqlite3.Connection) -> set[int]:
    return {step for (step,) in db.execute("SELECT step FROM evals WHERE NOT voided")}


def _episodes(db: sqlite3.Connection, group_id: int) -> list[Episode]:
    return [
        Episode(
            row["id"],
            turns_of(db, row["id"]),
            Ending(row["ending"]),
            reward=row["reward"],
            advantage=row["advantage"],
            flags=tuple(stored_json(row["flags"])),
        )
        for row in db.execute("SELECT * FROM episodes WHERE group_id = ?", (group_id,)).fetchall()
    ]
