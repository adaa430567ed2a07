"""Reading a run, live or ended. A reader never blocks the supervisor."""

import sqlite3
from array import array
from collections import defaultdict
from dataclasses import fields
from typing import Any, Self, TypeVar

from appliance.records import Message, RunState, Turn
from appliance.store.damage import damage_error, stored_json
from appliance.store.folder import RunFolder, step_of
from appliance.store.schema import connect, has_table
from appliance.store.views import (
    AlertView,
    BodyView,
    ColdEvalView,
    EpisodeView,
    EvalView,
    LossesView,
    RunView,
    SetupView,
    StepView,
)
from appliance.store.writer import process_start

_View = TypeVar("_View", SetupView, StepView, EvalView, AlertView, EpisodeView, BodyView)
_JSON_COLUMNS = ("metrics", "parts", "flags", "not_passed")
_EPISODES = 'SELECT e.*, g.id AS "group", kind, task, step, voided FROM episodes e JOIN groups g ON g.id = group_id'


class Reader:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.db = connect(folder.store, "ro")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.db.close()
        if explanation := damage_error(error, self.folder.store):
            raise explanation from error

    def run(self) -> RunView:
        facts = self._facts()
        alive = "pid" in facts and process_start(facts["pid"]) == facts["pid_started"]
        if not alive:
            # It may have ended in good order, or been started again, since we read the facts.
            before, facts = facts, self._facts()
            if facts.get("pid") != before.get("pid"):
                return self.run()
        state = RunState(facts.get("state", RunState.STARTING))
        if not alive and not state.ended:
            error = f"The supervisor was killed, or its machine went down.\nFix: `appliance resume {self.folder.name}`"
            state, facts = RunState.FAILED, facts | {"error": error, "exit_code": 1, "activity": ""}
        lost = "SELECT count(*) FROM groups WHERE state = ? AND kind = 'train' AND NOT voided"
        return RunView(
            name=self.folder.name,
            folder=str(self.folder.path),
            state=state,
            pid=facts["pid"] if alive else None,
            activity=facts.get("activity", ""),
            error=facts.get("error", ""),
            exit_code=facts.get("exit_code", 0),
            step=self.db.execute("SELECT max(step) FROM steps WHERE NOT voided").fetchone()[0] or 0,
            total_steps=facts.get("steps", 0),
            created=facts.get("created", 0.0),
            started=facts.get("started", 0.0),
            ended=facts.get("ended"),
            checkpoint_step=facts.get("checkpoint_step"),
            model=str(model) if facts.get("exported_step") and (model := self.folder.path / "model").is_dir() else None,
            dropped_groups=self.db.execute(lost, ("dropped",)).fetchone()[0],
            failed_groups=self.db.execute(lost, ("failed",)).fetchone()[0],
            paused_for=facts.get("paused_for", "") if state == RunState.PAUSED else "",
            pause_means=facts.get("pause_means", "") if state == RunState.PAUSED else "",
            best_step=step_of(best) if (best := self.folder.best()) else None,
            cold_eval=ColdEvalView(**stored_json(facts["cold_eval"])) if facts.get("cold_eval") else None,
        )

    def losses(self) -> LossesView:
        """It reads every episode. What merely ran when the run was stopped is left out."""
        kept = "state = 'used' AND reward IS NOT NULL"
        lost = "(state = 'dropped' OR (ending = 'infra_error' AND turns) OR (state = 'used' AND ending = 'cancelled'))"
        sums = ", ".join(f"total({each}), total(sampled_tokens * ({each}))" for each in (lost, kept))
        query = f"SELECT {sums} FROM episodes JOIN groups g ON g.id = group_id WHERE kind = 'train' AND NOT voided"
        return LossesView(*map(int, self.db.execute(query).fetchone()))

    def supervisor_id(self) -> int | None:
        """The process that last took the run, whether or not it lives."""
        return self._facts().get("pid")

    def get(self, key: str) -> object:
        return self._facts().get(key)

    def setup(self) -> list[SetupView]:
        return [view_of(SetupView, row) for row in self.db.execute("SELECT * FROM setup ORDER BY rowid")]

    def steps(self) -> list[StepView]:
        rows = self.db.execute("SELECT * FROM steps WHERE NOT voided ORDER BY step").fetchall()
        tasks = defaultdict(list)
        for step, task in self.db.execute("SELECT step, task FROM groups WHERE kind = 'train' AND NOT voided"):
            tasks[step].append(task)
        return [view_of(StepView, row, tasks=tasks[row["step"]]) for row in rows]

    def evals(self) -> list[EvalView]:
        query = """SELECT evals.*, 1.0 * solved / episodes AS rate, coalesce(run.value, '') AS differs_in
            FROM evals LEFT JOIN run ON run.key = 'eval_differs_in/' || step WHERE NOT voided ORDER BY step"""
        return [view_of(EvalView, row) for row in self.db.execute(query)]

    def alerts(self) -> list[AlertView]:
        return [view_of(AlertView, row) for row in self.db.execute("SELECT * FROM alerts ORDER BY id")]

    def episodes(self, limit: int, step: int | None = None, task: str | None = None) -> list[EpisodeView]:
        """The newest `limit`, oldest first."""
        where = "(?1 IS NULL OR step = ?1) AND (?2 IS NULL OR task = ?2)"
        return self.episodes_where(f"WHERE {where} ORDER BY e.id DESC LIMIT ?3", step, task, limit or -1)[::-1]

    def live_episodes(self) -> list[EpisodeView]:
        return self.episodes_where("WHERE ending IS NULL ORDER BY e.id")

    def episode(self, episode_id: int) -> EpisodeView | None:
        return next(iter(self.episodes_where("WHERE e.id = ?", episode_id)), None)

    def body(self, episode_id: int) -> BodyView:
        row = self.db.execute("SELECT * FROM bodies WHERE episode = ?", (episode_id,)).fetchone()
        return view_of(BodyView, row) if row else BodyView("", "", "", {})

    def turns(self, episode_id: int) -> list[Turn]:
        return turns_of(self.db, episode_id)

    def _facts(self) -> dict[str, Any]:
        return dict(self.db.execute("SELECT key, value FROM run").fetchall())

    def episodes_where(self, clauses: str, *values: object) -> list[EpisodeView]:
        rows = self.db.execute(f"{_EPISODES} {clauses}", values)
        return [view_of(EpisodeView, row, voided=bool(row["voided"])) for row in rows]


def turns_of(db: sqlite3.Connection, episode_id: int, number: int | None = None) -> list[Turn]:
    """All of them, or only that with `number`."""
    query = "SELECT * FROM turns WHERE episode = ?1 AND (?2 IS NULL OR number = ?2) ORDER BY number"
    return [
        Turn(
            number=row["number"],
            segment=row["segment"],
            messages=[Message(**each) for each in stored_json(row["messages"])],
            prompt_ids=array("i", row["given"]),
            started=row["began"],
            completion_ids=array("i", row["sampled"]),
            logprobs=array("f", row["logprobs"]),
            versions=array("i", row["versions"]),
            reply=row["reply"],
            finish=row["finish"],
            ended=row["ended"],
        )
        for row in db.execute(query, (episode_id, number))
    ]


def task_digests_of(db: sqlite3.Connection, step: int) -> dict[str, str]:
    """The digest of each task that `step` was evaluated on. An older release recorded none."""
    if not has_table(db, "task_digests"):
        return {}
    return dict(db.execute("SELECT task, digest FROM task_digests WHERE step = ?", (step,)).fetchall())


def view_of(kind: type[_View], row: sqlite3.Row, **given: Any) -> _View:
    names = [each.name for each in fields(kind) if each.name not in given]
    values: dict[str, Any] = {name: stored_json(row[name]) if name in _JSON_COLUMNS else row[name] for name in names}
    return kind(**values | given)
