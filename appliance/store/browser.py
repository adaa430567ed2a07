"""The questions that the TUI asks of a store. All but `task_histories` take the same time however long the run is."""

import json
import sqlite3
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean

from appliance.records import Message
from appliance.store.damage import stored_json
from appliance.store.queries import view_of
from appliance.store.reader import Reader
from appliance.store.schema import has_table
from appliance.store.views import EpisodeView, StepView

OUTCOMES = ("solved", "tests failed", "no patch", "bad tool call", "hit a limit", "agent error", "infra error")
LIMITS = ("turn_limit", "context_limit", "time_limit")
_OUTCOME = f"""CASE WHEN ending = 'infra_error' THEN 6 WHEN reward >= 1 THEN 0 WHEN ending IN {LIMITS} THEN 4
    WHEN ending = 'agent_error' THEN 5 WHEN flags LIKE '%malformed_call%' THEN 3 WHEN flags LIKE '%empty_patch%' THEN 2
    ELSE 1 END"""
_USED = "FROM groups g JOIN episodes e ON g.id = group_id WHERE NOT voided"


@dataclass(frozen=True)
class GroupView:
    id: int
    task: str
    kind: str
    step: int | None
    episodes: list[EpisodeView]

    @property
    def rewards(self) -> list[float]:
        return [each.reward for each in self.episodes if each.reward is not None]

    @property
    def mean(self) -> float | None:
        return fmean(rewards) if (rewards := self.rewards) else None


@dataclass(frozen=True)
class Tally:
    """Of a step's episodes, leaving out those that were cancelled."""

    outcomes: Counter[str]
    limited: int
    """Those that a limit ended, solved or not."""
    tokens: int

    def share(self, count: int) -> float:
        return count / max(1, self.outcomes.total())


@dataclass(frozen=True)
class TurnSummary:
    number: int
    tokens: int
    seconds: float
    finish: str
    start: str


@dataclass
class TaskHistory:
    id: str
    held_out: bool = False
    visits: list[tuple[int, int, float]] = field(default_factory=list)
    """The step, the group and its mean reward."""
    reason: str = ""
    excluded: bool = False


@dataclass(frozen=True)
class Event:
    time: float
    kind: str
    message: str


class Browser(Reader):
    _known: tuple[object, ...] = ()
    _steps: Sequence[StepView] = ()
    _tallies: dict[int, Tally]

    def history(self) -> Sequence[StepView]:
        """The steps, without their tasks. The same object for as long as they are the same."""
        known = tuple(self.db.execute("SELECT count(*), max(id) FROM steps WHERE NOT voided").fetchone())
        if known != self._known:
            rows = self.db.execute("SELECT * FROM steps WHERE NOT voided ORDER BY step")
            self._known, self._tallies = known, {}
            self._steps = [view_of(StepView, row, tasks=[]) for row in rows]
        return self._steps

    def tally(self, step: int) -> Tally:
        if step not in self._tallies:
            rows = self.db.execute(
                f"SELECT {_OUTCOME}, count(*), sum(ending IN {LIMITS}), sum(sampled_tokens) {_USED} "
                "AND step = ? AND kind = 'train' AND ending != 'cancelled' GROUP BY 1",
                (step,),
            ).fetchall()
            outcomes = Counter({OUTCOMES[row[0]]: row[1] for row in rows})
            self._tallies[step] = Tally(outcomes, sum(row[2] for row in rows), sum(row[3] for row in rows))
        return self._tallies[step]

    def groups_of(self, step: int, kind: str = "train") -> list[GroupView]:
        return self._groups("step = ? AND kind = ? AND NOT voided", step, kind)

    def open_groups(self) -> list[GroupView]:
        """Those that are being played, or that wait for a step."""
        return self._groups("state IN ('running', 'ready') AND NOT voided")

    def group(self, group_id: int) -> GroupView:
        return self._groups("g.id = ?", group_id)[0]

    def usual_rewards(self, tasks: Sequence[str], before: int) -> dict[str, float]:
        """Each task's mean reward in the steps before one."""
        chosen = "SELECT id FROM groups WHERE task IN (SELECT value FROM json_each(?)) AND +step < ? AND kind = 'train'"
        query = f"SELECT task, avg(reward) {_USED} AND g.id IN ({chosen}) AND reward IS NOT NULL GROUP BY task"
        return dict(self.db.execute(query, (json.dumps(tasks), before)).fetchall())

    def turn_summaries(self, episode: int) -> list[TurnSummary]:
        columns = "number, length(sampled) / 4, ended - began, finish, substr(reply, 1, 200)"
        rows = self.db.execute(f"SELECT {columns} FROM turns WHERE episode = ? ORDER BY number", (episode,))
        return [TurnSummary(*row) for row in rows]

    def has_prompt(self, episode: int) -> bool:
        return self._prompt_row("1", episode) is not None

    def prompt(self, episode: int) -> list[Message]:
        """The first prompt of an episode that has no turn. It is empty until the agent has sent one."""
        row = self._prompt_row("messages", episode)
        return [Message(**each) for each in stored_json(row[0])] if row else []

    def _prompt_row(self, column: str, episode: int) -> sqlite3.Row | None:
        if not has_table(self.db, "prompts"):
            return None
        query = f"SELECT {column} FROM prompts WHERE episode = ?"
        row: sqlite3.Row | None = self.db.execute(query, (episode,)).fetchone()
        return row

    def task_histories(self) -> list[TaskHistory]:
        found: dict[str, TaskHistory] = {}
        query = f"SELECT task, kind, step, g.id, avg(reward) {_USED} AND +step >= 0 GROUP BY g.id"
        for task, kind, step, group, mean in self.db.execute(query):
            if task not in found:
                found[task] = TaskHistory(task, kind == "eval")
            if mean is not None:
                found[task].visits.append((step, group, mean))
        for task, reason, by_operator in self.db.execute("SELECT * FROM set_aside"):
            history = found.setdefault(task, TaskHistory(task))
            history.reason, history.excluded = reason, bool(by_operator)
        for each in found.values():
            each.visits.sort()
        return [found[task] for task in sorted(found)]

    def excluded(self, task: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM set_aside WHERE task = ? AND by_operator", (task,)).fetchone())

    def events(self) -> list[Event]:
        return [Event(*row) for row in self.db.execute("SELECT time, kind, message FROM events ORDER BY id")]

    def newest_event_id(self) -> int | None:
        event_id: int | None = self._value("SELECT max(id) FROM events")
        return event_id

    def live_phases(self) -> dict[int, str]:
        """The phase of each episode that is running, by its id."""
        return dict(self.db.execute("SELECT id, phase FROM episodes WHERE ending IS NULL").fetchall())

    def set_aside_counts(self) -> tuple[int, int]:
        """How many tasks are set aside, and how many of those by an operator."""
        total, by_operator = self.db.execute("SELECT count(*), total(by_operator) FROM set_aside").fetchone()
        return total, int(by_operator)

    def alert_count(self) -> tuple[int, str]:
        """With the newest one's message."""
        row = self.db.execute("SELECT count(*), message, max(id) FROM alerts").fetchone()
        return row[0], row[1] or ""

    def _groups(self, condition: str, *values: object) -> list[GroupView]:
        episodes = self._episodes(f"WHERE {condition} ORDER BY g.id, rollout, e.id", *values)
        lists = (list(each) for _, each in groupby(episodes, lambda episode: episode.group))
        return [GroupView(each[0].group, each[0].task, each[0].kind, each[0].step, each) for each in lists]
