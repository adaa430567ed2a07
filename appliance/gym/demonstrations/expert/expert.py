"""A whole demonstration: reproduce, search, read, edit, test and submit, with now and then a mistake to recover from.

Only the new text of an edit, and the name of a new file, come from the gold patch.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from appliance.gateway.messages import ChatMessage
from appliance.gym.demonstrations.expert.edits import Edit, misquoted, next_edit, wrong_fix
from appliance.gym.demonstrations.expert.knowledge import CannotDemonstrate, Knowledge, Move, Moves
from appliance.gym.demonstrations.expert.search import Finder
from appliance.gym.demonstrations.expert.toolsets import Toolset
from appliance.records import SYMLINK, FileChange, Task

_EXAMPLE = re.compile(r"^```py(?:thon)?\r?\n(.*?)\s*^```", re.MULTILINE | re.DOTALL)
# A model learns each choice with its odds. Early ones are lopsided, so that a group's episodes share a long prefix.
_REPRODUCES, _TESTS = 0.95, 0.9
_MISTAKES = {"none": 0.65, "misquote": 0.08, "no_change": 0.07, "wrong_fix": 0.2}
_AMPLE_TURNS = 8
"""With fewer, none is spent on reproducing what the statement already reports."""
_HURRY_TURNS = 2
"""With so few left, `builtin` asks for the fix and for its submission."""


@dataclass(frozen=True)
class Fix:
    """A file before and after the gold patch."""

    before: FileChange
    after: FileChange


@dataclass(frozen=True)
class Check:
    """A command that may show the bug, and the text of the prompt that it is made from."""

    command: str
    shown: str


def checks_of(task: Task) -> list[Check]:
    """The statement's own example, and the task's visible tests."""
    example = _EXAMPLE.search(task.problem)
    checks = [Check(f"python - <<'EOF'\n{example[1]}\nEOF", example[1])] if example else []
    return checks + [Check(task.visible_test_command, task.visible_test_command)] * bool(task.visible_test_command)


@dataclass(frozen=True)
class Limits:
    turns_left: Callable[[], int]
    """With the one that is being written."""
    fits: Callable[[ChatMessage], bool]
    """Whether a reply is within the tokens of a turn."""


class Expert:
    def __init__(self, tools: Toolset, limits: Limits, prompt: str, check: Check | None, random: Random) -> None:
        """`check` passes after the gold patch."""
        self._tools = tools
        self._limits = limits
        self._random = random
        self._known = Knowledge(prompt)
        self._finder = Finder(tools, self._known)
        self._check = check.command if check and self._can_run(check) else ""
        self._check_shows_bug = bool(self._check)

    def moves(self, fixes: Sequence[Fix]) -> Moves[None]:
        if not fixes:
            raise CannotDemonstrate("it has no gold patch")
        if self._check and self._limits.turns_left() >= _AMPLE_TURNS and self._random.random() < _REPRODUCES:
            self._check_shows_bug = self._tools.command_failed((yield from self._finder.shell(self._check)))
        for fix in fixes:
            yield from self._change(fix, is_last=fix is fixes[-1])
        scripts = [fix.after.path for fix in fixes if fix.after.mode and fix.after.path.endswith(".py")]
        check = self._check or (scripts and shlex.join(["python", "-m", "py_compile", *scripts]))
        still_fails = False
        if check and self._limits.turns_left() > 1 and self._random.random() < _TESTS:
            still_fails = self._tools.command_failed((yield from self._finder.shell(check)))
        # The patch is right even then, but a model must not learn to hand in what it has just seen fail.
        yield Move(self._tools.finish(), learnt=not still_fails)

    def _change(self, fix: Fix, is_last: bool) -> Moves[None]:
        path, current, wanted = fix.after.path, _text(fix.before), _text(fix.after)
        if not fix.after.mode:
            yield from self._finder.list_down_to(path)
            yield from self._finder.shell(f"rm -- {shlex.quote(path)}")
            return
        if not current:
            self._known.add((yield Move(self._tools.create(path, wanted))))
            return
        if current.count("\r\n") == current.count("\n"):
            # The tools keep a file's line endings themselves.
            current, wanted = current.replace("\r\n", "\n"), wanted.replace("\r\n", "\n")
        while current != wanted:
            edit = self._next_edit(path, current, wanted)
            yield from self._finder.read_up_to(path, current, edit)
            if is_last and current.replace(edit.old, edit.new) == wanted:
                yield from self._last_edit(path, current, wanted, edit)
                return
            yield from self._edit(path, edit, Move(self._tools.edit(path, edit.old, edit.new)))
            current = current.replace(edit.old, edit.new)

    def _last_edit(self, path: str, current: str, wanted: str, edit: Edit) -> Moves[None]:
        """It may begin with a mistake, if the turns allow for a recovery."""
        mistake = self._choice(_MISTAKES)
        wrong = wrong_fix(edit, self._random)
        is_needed = True
        can_test = self._check_shows_bug and self._limits.turns_left() > 1 + _HURRY_TURNS
        if mistake == "wrong_fix" and wrong and can_test:
            slip = replace(edit, new=wrong)
            yield from self._edit(path, slip, Move(self._tools.edit(path, slip.old, slip.new), learnt=False))
            is_needed = self._tools.command_failed((yield from self._finder.shell(self._check)))
            edit = self._next_edit(path, current.replace(slip.old, slip.new), wanted)
        elif mistake != "none" and self._limits.turns_left() > self._turns_to_finish(path, edit):
            mistake = self._random.choice(("misquote", "no_change")) if mistake == "wrong_fix" else mistake
            old = misquoted(edit, current) if mistake == "misquote" else None
            yield from self._failed_edit(self._closing(path, old or edit.old, edit.new if old else edit.old))
        yield from self._edit(path, edit, Move(self._closing(path, edit.old, edit.new), learnt=is_needed))

    def _turns_to_finish(self, path: str, edit: Edit) -> int:
        """The fewest turns that the last edit and the end of the episode take."""
        return 1 if self._with_submission(self._tools.edit(path, edit.old, edit.new)) else 2

    def _closing(self, path: str, old: str, new: str) -> ChatMessage:
        """Near the end of its turns, an agent hands in its last edit without testing it."""
        reply = self._tools.edit(path, old, new)
        hurried = self._with_submission(reply)
        return hurried if hurried and self._limits.turns_left() <= _HURRY_TURNS else reply

    def _with_submission(self, edit: ChatMessage) -> ChatMessage | None:
        """The edit in a reply that also ends the episode, if the agent and its budget allow that."""
        both = self._tools.and_finish(edit)
        return both if both != edit and self._limits.fits(both) else None

    def _failed_edit(self, reply: ChatMessage) -> Moves[None]:
        if self._limits.fits(reply):
            result = yield Move(reply, learnt=False)
            if self._tools.was_edited(result):
                raise CannotDemonstrate("the agent's tool took an edit that should have failed")
            self._known.add(result)

    def _edit(self, path: str, edit: Edit, move: Move) -> Moves[None]:
        result = yield move
        if not self._tools.was_edited(result):
            raise CannotDemonstrate("the agent's tool refused an edit")
        self._known.add(result)
        self._known.add_edit(path, edit)

    def _next_edit(self, path: str, current: str, wanted: str) -> Edit:
        edit = next_edit(path, current, wanted)
        if self._limits.fits(self._tools.edit(path, edit.old, edit.new)):
            return edit
        return next_edit(path, current, wanted, whole_functions=False)

    def _can_run(self, check: Check) -> bool:
        return check.shown in self._known.prompt and self._limits.fits(self._tools.shell(check.command))

    def _choice(self, odds: dict[str, float]) -> str:
        return self._random.choices(list(odds), list(odds.values()))[0]


def _text(file: FileChange) -> str:
    try:
        text = file.data.decode()
    except UnicodeDecodeError:
        raise CannotDemonstrate("its gold patch changes a file that is not UTF-8 text") from None
    if file.mode == SYMLINK or "\0" in text:
        raise CannotDemonstrate("its gold patch changes a link or a binary file")
    return text
