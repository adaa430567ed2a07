"""The expert's script: reproduce, search, read, edit, test and submit, with now and then a mistake to recover from.

Only the new text of an edit, and the name of a new file, come from the gold patch.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from appliance.gateway.messages import ChatMessage
from appliance.gym.demonstrations.expert.edits import TextEdit, misquote, next_edit, wrong_fix
from appliance.gym.demonstrations.expert.knowledge import CannotDemonstrate, EpisodeKnowledge, ExpertTurn, Turns
from appliance.gym.demonstrations.expert.navigator import CodeNavigator
from appliance.gym.demonstrations.expert.toolsets import Toolset
from appliance.records import SYMLINK, FileChange, Task

_EXAMPLE = re.compile(r"^```py(?:thon)?\r?\n(.*?)\s*^```", re.MULTILINE | re.DOTALL)
# A model learns each choice with its odds. Early ones are lopsided, so that a group's episodes share a long prefix.
_REPRODUCE_PROBABILITY = 0.95
_TEST_PROBABILITY = 0.9
_MISTAKE_PROBABILITIES = {"none": 0.65, "misquote": 0.08, "no_change": 0.07, "wrong_fix": 0.2}
_AMPLE_TURNS = 8
"""With fewer turns, none is spent on reproducing what the statement already reports."""
_HURRY_TURNS = 2
"""With so few turns left, the agent `builtin` asks for the fix and for its submission."""


@dataclass(frozen=True)
class FileFix:
    """A file before and after the gold patch."""

    before: FileChange
    after: FileChange


@dataclass(frozen=True)
class BugCheck:
    """A command that may show the bug."""

    command: str
    prompt_text: str
    """The text that the command is made from. The expert runs it only if the prompt holds this."""


def possible_checks(task: Task) -> list[BugCheck]:
    """List the checks that a task offers: its statement's own example, and its visible tests."""
    checks = []
    if example := _EXAMPLE.search(task.problem):
        checks.append(BugCheck(f"python - <<'EOF'\n{example[1]}\nEOF", prompt_text=example[1]))
    if task.visible_test_command:
        checks.append(BugCheck(task.visible_test_command, prompt_text=task.visible_test_command))
    return checks


@dataclass(frozen=True)
class ExpertBudget:
    """The episode's limits, as the expert sees them."""

    turns_left: Callable[[], int]
    """Returns how many turns are left, with the one that is being written."""
    fits: Callable[[ChatMessage], bool]
    """Returns whether a reply is within the tokens of a turn."""


class ScriptedExpert:
    """A scripted agent that knows the gold patch, and makes it step by step with an agent's own tools."""

    def __init__(
        self, tools: Toolset, budget: ExpertBudget, prompt: str, check: BugCheck | None, random: Random
    ) -> None:
        """Begin an episode with this prompt. `check` must pass after the gold patch."""
        self._tools = tools
        self._budget = budget
        self._random = random
        self._knowledge = EpisodeKnowledge(prompt)
        self._navigator = CodeNavigator(tools, self._knowledge)
        self._check_command = check.command if check and self._can_run(check) else ""
        self._check_shows_bug = bool(self._check_command)

    def play(self, fixes: Sequence[FileFix]) -> Turns[None]:
        """Yield the turns of the whole episode."""
        if not fixes:
            raise CannotDemonstrate("it has no gold patch")
        can_reproduce = self._check_command and self._budget.turns_left() >= _AMPLE_TURNS
        if can_reproduce and self._random.random() < _REPRODUCE_PROBABILITY:
            self._check_shows_bug = yield from self._command_fails(self._check_command)
        for fix in fixes:
            yield from self._change_file(fix, is_last=fix is fixes[-1])
        final_check = self._check_command or _compile_command(fixes)
        still_fails = False
        if final_check and self._budget.turns_left() > 1 and self._random.random() < _TEST_PROBABILITY:
            still_fails = yield from self._command_fails(final_check)
        # The patch is right even then, but a model must not learn to hand in what it has just seen fail.
        yield ExpertTurn(self._tools.finish(), trained=not still_fails)

    def _command_fails(self, command: str) -> Turns[bool]:
        result = yield from self._navigator.run_shell(command)
        return self._tools.command_failed(result)

    def _change_file(self, fix: FileFix, is_last: bool) -> Turns[None]:
        path = fix.after.path
        current = _decode(fix.before)
        wanted = _decode(fix.after)
        if not fix.after.mode:
            yield from self._navigator.list_down_to(path)
            yield from self._navigator.run_shell(f"rm -- {shlex.quote(path)}")
            return
        if not current:
            result = yield ExpertTurn(self._tools.create(path, wanted))
            self._knowledge.add_result(result)
            return
        if current.count("\r\n") == current.count("\n"):
            # The tools keep a file's line endings themselves.
            current = current.replace("\r\n", "\n")
            wanted = wanted.replace("\r\n", "\n")
        while current != wanted:
            edit = self._next_edit(path, current, wanted)
            yield from self._navigator.read_up_to(path, current, edit)
            if is_last and edit.apply_to(current) == wanted:
                yield from self._make_last_edit(path, current, wanted, edit)
                return
            yield from self._make_edit(path, edit, ExpertTurn(self._edit_reply(path, edit)))
            current = edit.apply_to(current)

    def _make_last_edit(self, path: str, current: str, wanted: str, edit: TextEdit) -> Turns[None]:
        """Make the episode's last edit. A mistake may come first, if the turns allow for a recovery."""
        mistake = self._draw_mistake()
        wrong_text = wrong_fix(edit, self._random)
        is_needed = True
        can_test = self._check_shows_bug and self._budget.turns_left() > 1 + _HURRY_TURNS
        if mistake == "wrong_fix" and wrong_text and can_test:
            wrong_edit = replace(edit, new=wrong_text)
            yield from self._make_edit(path, wrong_edit, ExpertTurn(self._edit_reply(path, wrong_edit), trained=False))
            is_needed = yield from self._command_fails(self._check_command)
            edit = self._next_edit(path, wrong_edit.apply_to(current), wanted)
        elif mistake != "none" and self._budget.turns_left() > self._turns_to_finish(path, edit):
            if mistake == "wrong_fix":
                mistake = self._random.choice(("misquote", "no_change"))
            misquoted = misquote(edit, current) if mistake == "misquote" else None
            failing_edit = replace(edit, old=misquoted) if misquoted else replace(edit, new=edit.old)
            yield from self._make_failing_edit(self._last_edit_reply(path, failing_edit))
        yield from self._make_edit(path, edit, ExpertTurn(self._last_edit_reply(path, edit), trained=is_needed))

    def _make_edit(self, path: str, edit: TextEdit, turn: ExpertTurn) -> Turns[None]:
        result = yield turn
        if not self._tools.was_edited(result):
            raise CannotDemonstrate("the agent's tool refused an edit")
        self._knowledge.add_result(result)
        self._knowledge.add_edit(path, edit)

    def _make_failing_edit(self, reply: ChatMessage) -> Turns[None]:
        if self._budget.fits(reply):
            result = yield ExpertTurn(reply, trained=False)
            if self._tools.was_edited(result):
                raise CannotDemonstrate("the agent's tool took an edit that should have failed")
            self._knowledge.add_result(result)

    def _turns_to_finish(self, path: str, edit: TextEdit) -> int:
        """Return the fewest turns that the last edit and the end of the episode take."""
        return 1 if self._with_submission(self._edit_reply(path, edit)) else 2

    def _edit_reply(self, path: str, edit: TextEdit) -> ChatMessage:
        return self._tools.edit(path, edit.old, edit.new)

    def _last_edit_reply(self, path: str, edit: TextEdit) -> ChatMessage:
        """Return the reply that makes the last edit. Near the end of the turns it also hands that in, untested."""
        reply = self._edit_reply(path, edit)
        with_submission = self._with_submission(reply)
        return with_submission if with_submission and self._budget.turns_left() <= _HURRY_TURNS else reply

    def _with_submission(self, reply: ChatMessage) -> ChatMessage | None:
        """Return an edit's reply such that it also ends the episode, if the agent and its budget allow that."""
        combined = self._tools.with_finish(reply)
        return combined if combined != reply and self._budget.fits(combined) else None

    def _next_edit(self, path: str, current: str, wanted: str) -> TextEdit:
        """Return the next edit, which rewrites a short function whole if that fits into a turn."""
        edit = next_edit(path, current, wanted)
        if self._budget.fits(self._edit_reply(path, edit)):
            return edit
        return next_edit(path, current, wanted, whole_functions=False)

    def _can_run(self, check: BugCheck) -> bool:
        return check.prompt_text in self._knowledge.prompt and self._budget.fits(self._tools.shell(check.command))

    def _draw_mistake(self) -> str:
        return self._random.choices(list(_MISTAKE_PROBABILITIES), weights=list(_MISTAKE_PROBABILITIES.values()))[0]


def _compile_command(fixes: Sequence[FileFix]) -> str:
    """Return a command that compiles the changed Python files, or nothing if there are none."""
    paths = [fix.after.path for fix in fixes if fix.after.mode and fix.after.path.endswith(".py")]
    return shlex.join(["python", "-m", "py_compile", *paths]) if paths else ""


def _decode(file: FileChange) -> str:
    try:
        text = file.data.decode()
    except UnicodeDecodeError:
        raise CannotDemonstrate("its gold patch changes a file that is not UTF-8 text") from None
    if file.mode == SYMLINK or "\0" in text:
        raise CannotDemonstrate("its gold patch changes a link or a binary file")
    return text
