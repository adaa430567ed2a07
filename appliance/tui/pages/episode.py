"""One episode: its turns, and four views of it."""

from collections.abc import Callable
from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal

from appliance.store.base_model import base_model_folder
from appliance.store.browser import TurnSummary
from appliance.store.views import EpisodeView
from appliance.tui import evidence
from appliance.tui.formatting import change, count, lasted, mark, notes, number, state
from appliance.tui.page import Keys, Page
from appliance.tui.run_state import WatchedRun
from appliance.tui.token_text import pieces
from appliance.tui.widgets.pager import Pager, plain
from appliance.tui.widgets.panel import Panel, fitted
from appliance.tui.widgets.prompt import Hints
from appliance.tui.widgets.table import Column, Rows, Table
from appliance.utils.text import one_line, printable

_VIEWS = {"t": "transcript", "d": "diff", "e": "tests", "x": "tokens"}
_TURNS = Rows[TurnSummary](
    [Column("#", 3, right=True), Column("tokens", 6, right=True), Column("reply", 8, grow=1, least=24)],
    lambda turn: [str(turn.number + 1), count(turn.tokens), turn.start],
    lambda turn: turn.number,
    lambda turn: turn.start,
)


def _untrained(episode: EpisodeView) -> str:
    if episode.kind == "eval":
        return "; not trained: held-out"
    if episode.ending and episode.reward is None:
        return "; not trained: no reward"
    return "; not trained: no advantage" if episode.advantage == 0 else ""


class Episode(Page):
    DEFAULT_CSS = (
        "Episode #facts { height: 2; } Episode Table { width: 22%; min-width: 16; } Episode Pager { width: 1fr; }"
    )
    HINTS = (("←→", "turn"), ("[ ]", "sibling"), ("f", "follow"), ("/", "search"), ("esc", "back"), ("y", "copy"))

    def __init__(self, watched: WatchedRun, episode: int, view: str = "t", follow: bool = False) -> None:
        super().__init__(watched)
        self._number, self._view, self._following = episode, view, follow
        self._shown: tuple[object, ...] = ()
        self._facts = Panel(self._fact_lines, name="facts")
        self._turns = Table("Turns", _TURNS, "None yet.", self._turn_chosen)
        self._pager = self.main = Pager("transcript")

    def compose(self) -> ComposeResult:
        yield self._facts
        yield Horizontal(self._turns, self._pager)

    def load(self) -> None:
        episode = self.store.episode(self._number)
        assert episode
        self._episode, self.crumb = episode, f"episode {episode.id}"
        if len(self._turns.rows) != episode.turns or self._shown[:1] != (episode.id,):
            self._turns.show(self.store.turn_summaries(episode.id))
        # The next turn must not take the page from someone who scrolls or searches.
        self._following &= not self._pager.touched
        if self._following:
            self._turns.select(episode.turns - 1)
        self._turns.display = by_turn = self._view in "tx"
        turn = self._turns.selected.number if by_turn and self._turns.selected else None
        prompted = not episode.turns and self.store.has_prompt(episode.id)
        shown = (episode.id, self._view, turn, turn is None and episode.ending, prompted)
        if shown != self._shown:
            self._shown = shown
            self._show(turn)
        self._facts.redraw()

    def keys(self) -> Keys:
        turns = {key: lambda: self._turns.move(-1) for key in ("left", "h")}
        turns |= {key: lambda: self._turns.move(1) for key in ("right", "l")}
        views = {key: partial(self._change, key) for key in _VIEWS}
        siblings = {"[": lambda: self._sibling(-1), "]": lambda: self._sibling(1)}
        return {"s": self._to_sampled, **turns, **views, **siblings, "f": self._follow, "y": self._copy}

    def episode_in_view(self) -> int:
        return self._number

    def task_in_view(self) -> str:
        return self._episode.task

    def _show(self, number: int | None) -> None:
        pager, episode = self._pager, self._episode
        pager.header = evidence.Tokens.HEADER if self._view == "x" and number is not None else ""
        pager.following = self._following and self._view == "t"
        if self._view in "de":
            pager.entitle(_VIEWS[self._view])
            lines = evidence.diff if self._view == "d" else evidence.tests
            return pager.show(lines(episode, self.store.body(episode.id)), from_top=True)
        if number is None:
            pager.entitle("first prompt")
            return pager.show(evidence.before_first_reply(episode, self.store.prompt(episode.id)), from_top=True)
        (turn,) = self.store.turns(episode.id, number)
        pager.entitle(f"turn {number + 1}, segment {turn.segment + 1}")
        if self._view == "t":
            return pager.show(evidence.transcript(turn), from_top=True)
        pager.entitle(
            f"turn {number + 1}: {len(turn.prompt_ids)} tokens given, {len(turn.completion_ids)} sampled{_untrained(episode)}"
        )
        pager.show(evidence.Tokens(turn, lambda _: "…"), from_top=True)
        model = base_model_folder(self.store)
        return self.in_background(lambda: pieces(model), self._name_tokens)

    def _name_tokens(self, piece: Callable[[int], str]) -> None:
        if isinstance(tokens := self._pager.content, evidence.Tokens):
            tokens.piece = piece
            self._pager.redraw()

    def _to_sampled(self) -> None:
        if isinstance(tokens := self._pager.content, evidence.Tokens):
            self._pager.go_to(tokens.first_sampled)

    def hints(self) -> Hints:
        return (("s", "first sampled"), *self.HINTS) if self._view == "x" else self.HINTS

    def _change(self, view: str) -> None:
        self._view = view
        self.load()

    def _turn_chosen(self) -> None:
        self._following = False
        self.load()

    def _follow(self) -> None:
        self._following = not self._following
        self._pager.follow(self._following and self._view == "t")
        self.load()

    def _sibling(self, places: int) -> None:
        siblings = [each.id for each in self.store.group(self._episode.group).episodes]
        self._number = siblings[(siblings.index(self._number) + places) % len(siblings)]
        self.load()

    def _copy(self) -> None:
        self.app.copy_to_clipboard("".join(f"{printable(plain(line))}\n" for line in self._pager.content))
        self.ui.prompt.say(f"Copied as shown. `appliance episodes --id {self._number} --json` has it whole.")

    def _fact_lines(self, width: int, _height: int) -> list[Text]:
        episode = self._episode
        facts = Text.assemble(
            *(" ", mark(episode), f" {state(episode)}  reward ", number(episode.reward), "  advantage "),
            *(change(episode.advantage), f"  {lasted(episode)}  ", (one_line(episode.task), "bold")),
            (f"  {one_line(notes(episode))}{'  voided' * episode.voided}", "yellow"),
        )
        views = Text(" ")
        for key, name in _VIEWS.items():
            views.append(
                f"[{key} {name}]" if key == self._view else f" {key} {name} ", "bold cyan" * (key == self._view)
            )
        return [fitted(facts, width), views.append("  following" * self._following, "yellow")]
