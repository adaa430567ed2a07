"""What all screens have in common. A page is mounted once, and `load` is called each second while it is in front."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from textual.widget import Widget

from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.pager import Pager
from appliance.tui.widgets.prompt import Hints
from appliance.tui.widgets.table import Table

if TYPE_CHECKING:
    from appliance.tui.app import WatchApp

_T = TypeVar("_T")
Keys = Mapping[str, Callable[[], object]]
ALL_THE_WAY = 10**9


class Page(Widget):
    DEFAULT_CSS = "Page { height: 1fr; layout: vertical; }"
    HINTS: ClassVar[Hints] = ()
    crumb = ""
    main: Table[Any] | Pager
    """What the keys for moving and filtering act on."""

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__()
        self.watched = watched
        self.store = watched.store
        self._busy = False

    @property
    def ui(self) -> "WatchApp":
        return cast("WatchApp", self.app)

    def load(self) -> None:
        """Read the store and show it, without moving the reader's place."""

    def keys(self) -> Keys:
        """This page's own, which come before all others."""
        return {}

    def hints(self) -> Hints:
        return self.HINTS

    def episode_in_view(self) -> int | None:
        return None

    def task_in_view(self) -> str | None:
        return None

    def moving_keys(self) -> Keys:
        main, page = self.main, max(1, self.main.size.height - 2)
        moves = {"j down": 1, "k up": -1, "pagedown space": page, "pageup": -page}
        moves |= {"g home": -ALL_THE_WAY, "G end": ALL_THE_WAY}
        keys: dict[str, Callable[[], object]] = {}
        for names, rows in moves.items():
            keys |= dict.fromkeys(names.split(), partial(main.move, rows))
        if isinstance(main, Table):
            return keys | {"!": main.toggle_failures}
        return keys | {"n": lambda: main.find(1), "N": lambda: main.find(-1)}

    def cursor_keys(self) -> Keys:
        def move(steps: int) -> None:
            self.watched.move_cursor(steps)
            self.load()

        moves = {"left": -1, "h": -1, "right": 1, "l": 1, "H": -10, "shift+left": -10, "L": 10, "shift+right": 10}
        return {key: partial(move, steps) for key, steps in (moves | {"f": ALL_THE_WAY}).items()}

    def in_background(self, work: Callable[[], _T], show: Callable[[_T], None]) -> None:
        """For what could hold up a key. While one piece is under way, another is not begun."""

        async def both() -> None:
            try:
                result = await asyncio.to_thread(work)
            finally:
                self._busy = False
            if self.watched is self.ui.watched:
                show(result)

        if not self._busy:
            self._busy = True
            self.app.run_worker(both(), group="reading", exit_on_error=False)
