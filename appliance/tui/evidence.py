"""An episode's transcript, diff, test evidence and tokens, as lines for a pager."""

import math
from collections.abc import Callable, Sequence
from typing import overload

from rich.text import Text

from appliance.records import Message, Turn
from appliance.store.describe import duration
from appliance.store.views import BodyView, EpisodeView
from appliance.tui.formatting import notes, state
from appliance.tui.widgets.pager import Line, lines_of, plain

_MOST_TESTS = 2000
_HEADER = ("index ", "--- ", "+++ ")


def heading(text: str) -> Line:
    return f"── {text}", "bold cyan"


def _messages(messages: Sequence[Message]) -> list[Line]:
    lines: list[Line] = []
    for message in messages:
        lines += [heading(message.role), *lines_of(message.content), Text()]
    return lines


def before_first_reply(episode: EpisodeView, prompt: Sequence[Message]) -> list[Line]:
    """An episode without a turn: its first prompt, if the agent has sent one."""
    waiting = "Waiting for the model's first reply." if prompt else "Waiting for the first turn."
    return [*_messages(prompt), ("The model has said nothing." if episode.ending else waiting, "dim")]


def transcript(turn: Turn) -> list[Line]:
    lines = _messages(turn.messages)
    cut = "" if turn.finish == "stop" else f", ended by {turn.finish.replace('_', ' ')}"
    title = f"── model: {len(turn.completion_ids)} tokens in {duration(turn.ended - turn.started)}{cut}"
    return [*lines, (title, "bold yellow"), *lines_of(turn.reply)]


def diff(episode: EpisodeView, body: BodyView) -> list[Line]:
    if body.patch:
        return lines_of(body.patch, _diff_style)
    if not episode.ending:
        return [("The diff is taken when the episode ends.", "dim")]
    if episode.reward is None:
        return [(f"There is no diff. Ending: {state(episode)}.", "dim"), *lines_of(body.error, "red")]
    return [("The episode changed no file.", "dim")]


def short_diff(episode: EpisodeView, body: BodyView) -> list[Line]:
    """For a narrow pane: one line names each file."""
    lines: list[Line] = []
    in_header = False
    for line in diff(episode, body):
        if (text := plain(line)).startswith("diff --git "):
            lines.append((text.rpartition(" b/")[2], "bold"))
            in_header = True
        elif not (in_header := in_header and not text.startswith("@@")) or not text.startswith(_HEADER):
            lines.append(line)
    return lines


def _diff_style(line: str) -> str:
    if line.startswith(("diff ", "+++ ", "--- ", "index ", "new file", "deleted file")):
        return "bold"
    return {"+": "green", "-": "red", "@": "cyan"}.get(line[:1], "")


def tests(episode: EpisodeView, body: BodyView) -> list[Line]:
    if not episode.ending:
        return [("The tests run when the episode ends.", "dim")]
    reward = "No reward" if episode.reward is None else f"Reward {episode.reward:g}"
    lines: list[Line] = [(f"{reward}. Ending: {state(episode)}.", "bold")]
    lines += [
        (f"{name}: {share:.0%} passed", "green" if share >= 1 else "red") for name, share in episode.parts.items()
    ]
    lines += [(f"Noted: {notes(episode)}", "yellow")] * bool(notes(episode))
    if body.not_passed:
        lines += [Text(), heading(f"required tests that did not pass: {len(body.not_passed)}")]
        lines += [
            (" ".join(f"{how}  {test}".splitlines()), "red") for test, how in [*body.not_passed.items()][:_MOST_TESTS]
        ]
    for title, text in (("error", body.error), ("test output", body.test_output)):
        lines += [Text(), heading(title), *lines_of(text)] * bool(text)
    return lines


class Tokens(Sequence[Line]):
    """A line for each token that the turn added."""

    HEADER = f"{'id':>7} mask version {'logprob':>8}  text"

    def __init__(self, turn: Turn, piece: Callable[[int], str]) -> None:
        self._turn, self.piece = turn, piece

    @property
    def first_sampled(self) -> int:
        return len(self._turn.prompt_ids)

    def __len__(self) -> int:
        return len(self._turn.prompt_ids) + len(self._turn.completion_ids)

    @overload
    def __getitem__(self, at: int) -> Line: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Line]: ...
    def __getitem__(self, at: int | slice) -> Line | Sequence[Line]:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        turn, place = self._turn, at - len(self._turn.prompt_ids)
        if place < 0:
            return f"{turn.prompt_ids[at]:>7}    0 {'-':>7} {'-':>8}  {self.piece(turn.prompt_ids[at])}", "dim"
        token, logprob = turn.completion_ids[place], turn.logprobs[place]
        style = "green" if math.isfinite(logprob) and logprob > -2 else "yellow"
        return f"{token:>7}    1 {turn.versions[place]:>7} {logprob:>8.3f}  {self.piece(token)}", style
