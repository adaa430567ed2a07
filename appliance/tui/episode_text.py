"""An episode's transcript, diff, test results and tokens, as lines for a pager."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import overload

from rich.text import Text

from appliance.records import Message, Turn
from appliance.store.describe import format_duration
from appliance.store.views import BodyView, EpisodeView
from appliance.tui.formatting import episode_notes, episode_state
from appliance.tui.widgets.pager import Line, heading, line_text, lines_of

_MAX_TESTS_LISTED = 2000
_FILE_HEADER_STARTS = ("index ", "--- ", "+++ ")
_UNLIKELY_LOGPROB = -2


def _message_lines(messages: Sequence[Message]) -> list[Line]:
    lines: list[Line] = []
    for message in messages:
        lines += [heading(message.role), *lines_of(message.content), Text()]
    return lines


def first_prompt_lines(episode: EpisodeView, prompt: Sequence[Message]) -> list[Line]:
    """The lines for an episode that has no turn: its first prompt, if the agent has sent one."""
    if episode.ending:
        status = "The model has said nothing."
    elif prompt:
        status = "Waiting for the model's first reply."
    else:
        status = "Waiting for the first turn."
    return [*_message_lines(prompt), (status, "dim")]


def transcript_lines(turn: Turn) -> list[Line]:
    title = f"── model: {len(turn.completion_ids)} tokens in {format_duration(turn.ended - turn.started)}"
    if turn.finish != "stop":
        title += f", ended by {turn.finish.replace('_', ' ')}"
    return [*_message_lines(turn.messages), (title, "bold yellow"), *lines_of(turn.reply)]


def diff_lines(episode: EpisodeView, body: BodyView) -> list[Line]:
    if body.patch:
        return lines_of(body.patch, _diff_style)
    if not episode.ending:
        return [("The diff is taken when the episode ends.", "dim")]
    if episode.reward is None:
        return [(f"There is no diff. Ending: {episode_state(episode)}.", "dim"), *lines_of(body.error, "red")]
    return [("The episode changed no file.", "dim")]


def short_diff_lines(episode: EpisodeView, body: BodyView) -> list[Line]:
    """The diff for a narrow pane, with each file's header cut down to the file's name."""
    lines: list[Line] = []
    in_header = False
    for line in diff_lines(episode, body):
        text = line_text(line)
        if text.startswith("diff --git "):
            lines.append((text.rpartition(" b/")[2], "bold"))
            in_header = True
            continue
        if text.startswith("@@"):
            in_header = False
        if not (in_header and text.startswith(_FILE_HEADER_STARTS)):
            lines.append(line)
    return lines


def _diff_style(line: str) -> str:
    if line.startswith(("diff ", "+++ ", "--- ", "index ", "new file", "deleted file")):
        return "bold"
    return {"+": "green", "-": "red", "@": "cyan"}.get(line[:1], "")


def grading_lines(episode: EpisodeView, body: BodyView) -> list[Line]:
    """The reward and its parts, the required tests that did not pass, and the tests' output."""
    if not episode.ending:
        return [("The tests run when the episode ends.", "dim")]
    reward = "No reward" if episode.reward is None else f"Reward {episode.reward:g}"
    lines: list[Line] = [(f"{reward}. Ending: {episode_state(episode)}.", "bold")]
    for name, share in episode.parts.items():
        lines.append((f"{name}: {share:.0%} passed", "green" if share >= 1 else "red"))
    if notes := episode_notes(episode):
        lines.append((f"Noted: {notes}", "yellow"))
    if body.not_passed:
        lines += [Text(), heading(f"required tests that did not pass: {len(body.not_passed)}")]
        for test, outcome in islice(body.not_passed.items(), _MAX_TESTS_LISTED):
            lines.append((" ".join(f"{outcome}  {test}".splitlines()), "red"))
    for title, text in (("error", body.error), ("test output", body.test_output)):
        if text:
            lines += [Text(), heading(title), *lines_of(text)]
    return lines


class TokenLines(Sequence[Line]):
    """A line for each token that a turn added, with its loss mask, weight version and logprob, made on demand."""

    HEADER = f"{'id':>7} mask version {'logprob':>8}  text"

    def __init__(self, turn: Turn, decode: Callable[[int], str]) -> None:
        self._turn = turn
        self.decode = decode

    @property
    def first_sampled(self) -> int:
        """The index of the first token that the model sampled."""
        return len(self._turn.prompt_ids)

    def __len__(self) -> int:
        return len(self._turn.prompt_ids) + len(self._turn.completion_ids)

    @overload
    def __getitem__(self, index: int) -> Line: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Line]: ...
    def __getitem__(self, index: int | slice) -> Line | Sequence[Line]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        turn = self._turn
        if index < self.first_sampled:
            token = turn.prompt_ids[index]
            return f"{token:>7}    0 {'-':>7} {'-':>8}  {self.decode(token)}", "dim"
        position = index - self.first_sampled
        token = turn.completion_ids[position]
        logprob = turn.logprobs[position]
        style = "green" if math.isfinite(logprob) and logprob > _UNLIKELY_LOGPROB else "yellow"
        return f"{token:>7}    1 {turn.versions[position]:>7} {logprob:>8.3f}  {self.decode(token)}", style
