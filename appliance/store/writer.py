"""Everything that is written to a run store as it happens. Each method is one transaction."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Concatenate, ParamSpec, TypeVar, Unpack

from appliance.records import Episode, Group, Message, RunState, Task, Turn, Verdict
from appliance.store.facts import RunFacts
from appliance.store.queries import Queries
from appliance.store.schema import OPTIONAL_TABLES, connect, create

_P = ParamSpec("_P")
_T = TypeVar("_T")
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


def _patient(method: "Callable[Concatenate[Writer, _P], _T]") -> "Callable[Concatenate[Writer, _P], _T]":
    """A transaction that met a full disk has been rolled back, and can be tried again."""

    def trying(self: "Writer", /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        while True:
            try:
                return method(self, *arguments, **options)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode not in _NO_ROOM or not self.make_room():
                    raise

    return trying


class Writer(Queries):
    """The one connection that writes to a store. It creates the store if there is none."""

    def __init__(self, path: Path) -> None:
        self.make_room: Callable[[], bool] = lambda: False
        """Is called when the disk is full, and says whether to try again."""
        if not path.exists():
            create(path)
        self.db = connect(path, "rw")
        self.db.execute("PRAGMA synchronous = NORMAL")
        self.db.executescript(OPTIONAL_TABLES)

    def set(self, /, **facts: Unpack[RunFacts]) -> None:
        self._set_facts(facts)

    def set_eval_conditions(self, step: int, conditions: Mapping[str, object]) -> None:
        self._set_facts({f"eval_conditions/{step}": json.dumps(conditions)})

    def set_eval_differences(self, step: int, conditions: str) -> None:
        """Record the conditions that keep the evaluation after `step` from comparing with the one before."""
        self._set_facts({f"eval_differs_in/{step}": conditions})

    @_patient
    def _set_facts(self, facts: Mapping[str, object]) -> None:
        with self.db:
            self._set(facts)

    @_patient
    def begin_run(self, setup: Mapping[str, str], steps: int) -> None:
        with self.db:
            self._cancel_unfinished()
            self.db.execute("INSERT OR IGNORE INTO run VALUES ('created', ?)", (time.time(),))
            self.db.execute("DELETE FROM setup")
            self.db.executemany("INSERT INTO setup (name, title) VALUES (?, ?)", setup.items())
            self._set({"state": RunState.STARTING, "steps": steps, "started": time.time(), "ended": None})
            self._set({"pid": os.getpid(), "pid_started": process_start(os.getpid())})
            self._set({"error": "", "exit_code": 0, "activity": "Setting up", "pulse": None})
        self.event("run", "Started.")

    @_patient
    def end_run(self, state: RunState, error: str = "", exit_code: int = 0) -> None:
        with self.db:
            self._cancel_unfinished()
            self.db.execute("UPDATE setup SET state = ? WHERE state = 'running'", (state,))
            self._set({"state": state, "error": error, "exit_code": exit_code, "ended": time.time(), "activity": ""})
        self.event("run", f"{state.capitalize()}. {error}".strip())

    @_patient
    def flush(self) -> None:
        """Put the log on disk, so that after a power cut no checkpoint is ahead of the store."""
        self.db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    @_patient
    def cancel_unfinished(self) -> None:
        with self.db:
            self._cancel_unfinished()

    def add_setup(self, name: str, title: str) -> None:
        self._write("INSERT INTO setup (name, title) VALUES (?, ?)", name, title)

    def setup_state(self, name: str, state: str) -> None:
        column = "started" if state == "running" else "ended"
        self._write(f"UPDATE setup SET state = ?, {column} = ? WHERE name = ?", state, time.time(), name)

    def setup_progress(self, name: str, detail: str, done: int, total: int) -> None:
        self._write("UPDATE setup SET detail = ?, done = ?, total = ? WHERE name = ?", detail, done, total, name)

    def alert(self, rule: str, message: str) -> None:
        """One that is raised again keeps its place, and gets the new time."""
        query = (
            "INSERT INTO alerts VALUES (NULL, ?, ?, ?) ON CONFLICT (rule, message) DO UPDATE SET time = excluded.time"
        )
        self._write(query, rule, message, time.time())

    def event(self, kind: str, message: str) -> None:
        self._write("INSERT INTO events VALUES (NULL, ?, ?, ?)", time.time(), kind, message)

    @_patient
    def set_aside(self, task: str, reason: str, by_operator: bool = False) -> None:
        """Without a reason, the task is back. Admission never overrules an operator."""
        with self.db:
            self.db.execute("DELETE FROM set_aside WHERE task = ? AND by_operator <= ?", (_storable(task), by_operator))
            if reason:
                row = (task, reason, by_operator)
                self.db.execute("INSERT OR IGNORE INTO set_aside VALUES (?, ?, ?)", [*map(_storable, row)])

    def void_groups(self, group_ids: Iterable[int]) -> None:
        with self.db:
            self.db.executemany("UPDATE groups SET voided = 1 WHERE id = ?", [(group_id,) for group_id in group_ids])

    def begin_group(self, kind: str, task: Task, epoch: int, version: int) -> Group:
        query = "INSERT INTO groups (kind, task, epoch, version) VALUES (?, ?, ?, ?)"
        return Group(self._write(query, kind, task.id, epoch, version), task, epoch, version)

    @_patient
    def end_group(self, group: Group, state: str) -> None:
        versions = [turn.versions[-1] for episode in group.episodes for turn in episode.turns]
        with self.db:
            newest = max([group.version, *versions])
            self.db.execute("UPDATE groups SET state = ?, newest = ? WHERE id = ?", (state, newest, group.id))
            rows = [(episode.advantage, episode.id) for episode in group.episodes]
            self.db.executemany("UPDATE episodes SET advantage = ? WHERE id = ?", rows)

    def begin_episode(self, group: Group, rollout: int) -> int:
        query = "INSERT INTO episodes (group_id, rollout, began) VALUES (?, ?, ?)"
        return self._write(query, group.id, rollout, time.time())

    def episode_phase(self, episode: Episode, phase: str) -> None:
        assert phase in ("acting", "grading")
        self._write(f"UPDATE episodes SET phase = ?, {phase} = ? WHERE id = ?", phase, time.time(), episode.id)

    def add_prompt(self, episode: int, messages: Sequence[Message]) -> None:
        self._write("REPLACE INTO prompts VALUES (?, ?)", episode, _encoded(messages))

    @_patient
    def add_turn(self, episode: Episode, turn: Turn) -> None:
        messages = _encoded(turn.messages)
        blobs = [each.tobytes() for each in (turn.prompt_ids, turn.completion_ids, turn.logprobs, turn.versions)]
        row = (episode.id, turn.number, turn.segment, messages, turn.reply, turn.finish, turn.started, turn.ended)
        with self.db:
            self.db.execute(f"INSERT INTO turns VALUES (NULL{', ?' * 12})", [*map(_storable, row), *blobs])
            if not turn.number:
                self.db.execute("DELETE FROM prompts WHERE episode = ?", (episode.id,))
            self.db.execute(
                "UPDATE episodes SET turns = turns + 1, sampled_tokens = sampled_tokens + ?, version = ? WHERE id = ?",
                (len(turn.completion_ids), episode.version, episode.id),
            )

    @_patient
    def end_episode(self, episode: Episode, verdict: Verdict | None) -> None:
        verdict = verdict or Verdict(0.0)
        summary = (
            episode.ending,
            episode.error_class,
            episode.reward,
            *map(json.dumps, (verdict.parts, verdict.flags)),
        )
        body = (episode.id, episode.error, verdict.patch, verdict.output, json.dumps(verdict.not_passed))
        with self.db:
            self.db.execute(
                "UPDATE episodes SET phase = 'ended', ending = ?, error_class = ?, reward = ?, parts = ?, flags = ?, "
                "ended = ? WHERE id = ?",
                (*summary, time.time(), episode.id),
            )
            self.db.execute("INSERT INTO bodies VALUES (?, ?, ?, ?, ?)", [*map(_storable, body)])

    @_patient
    def add_step(
        self, step: int, groups: Sequence[Group], metrics: Mapping[str, float], began: float, batched: float
    ) -> None:
        rewards = [episode.reward or 0.0 for group in groups for episode in group.scored]
        mixed = sum(group.mixed for group in groups)
        row = (step, fmean(rewards), len(rewards), len(groups), mixed, json.dumps(metrics), began, batched, time.time())
        with self.db:
            self.db.execute(f"INSERT INTO steps VALUES (NULL, ?, 0{', ?' * 8})", row)
            self._add_trained(group.task for group in groups)
            self._use(groups, step)

    def add_trained_tasks(self, tasks: Iterable[Task]) -> None:
        with self.db:
            self._add_trained(tasks)

    def _add_trained(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            known_by = (task.id, task.problem, task.patch or task.setup_patch)
            self.db.execute("INSERT OR IGNORE INTO trained_tasks VALUES (?, ?, ?)", [*map(_storable, known_by)])

    @_patient
    def add_eval(self, step: int, groups: Sequence[Group], wanted: int, began: float) -> None:
        rewards = [episode.reward for group in groups for episode in group.scored]
        row = (step, rewards.count(1.0), len(rewards), wanted - len(rewards), began, time.time())
        with self.db:
            self.db.execute(f"INSERT INTO evals VALUES (NULL, ?, 0{', ?' * 5})", row)
            self._use(groups, step)

    @_patient
    def set_task_digests(self, step: int, digests: Mapping[str, str]) -> None:
        """Record the content of the tasks that `step` is evaluated on."""
        rows = [(step, _storable(task), digest) for task, digest in digests.items()]
        with self.db:
            self.db.execute("DELETE FROM task_digests WHERE step = ?", (step,))
            self.db.executemany("INSERT INTO task_digests VALUES (?, ?, ?)", rows)

    def _use(self, groups: Sequence[Group], step: int) -> None:
        self.db.executemany("UPDATE groups SET state = 'used', step = ? WHERE id = ?", [(step, g.id) for g in groups])

    def _cancel_unfinished(self) -> None:
        self.db.execute("UPDATE groups SET state = 'cancelled' WHERE state = 'running'")
        self.db.execute("UPDATE episodes SET phase = 'ended', ending = 'cancelled' WHERE ending IS NULL")

    def _set(self, facts: Mapping[str, object]) -> None:
        self.db.executemany("REPLACE INTO run VALUES (?, ?)", [(key, _storable(each)) for key, each in facts.items()])

    @_patient
    def _write(self, query: str, *values: object) -> int:
        with self.db:
            return self.db.execute(query, [*map(_storable, values)]).lastrowid or 0


def process_start(pid: int) -> str | None:
    """Tells a process from a later one with the same id, whatever happens to the clock. None if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except (OSError, ValueError):
        return None
    return None if state == b"Z" else f"{boot}/{int(fields[18])}"


def _encoded(messages: Sequence[Message]) -> str:
    return json.dumps([{"role": each.role, "content": _storable(each.content)} for each in messages])


def _storable(value: object) -> object:
    """SQLite refuses the lone surrogates that stand for a file's undecodable bytes."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
