"""The episodes that are running, and below them those that ended last."""

import time
from collections.abc import Sequence

from rich.text import Text
from textual.widgets import DataTable

from appliance.store.describe import duration
from appliance.store.views import EpisodeView
from appliance.text import one_line

_COLUMNS = {"id": 6, "kind": 5, "task": 24, "state": 13, "turns": 5, "time": 6, "reward": 6}


class EpisodeTable(DataTable[Text]):
    def __init__(self) -> None:
        super().__init__(cursor_type="row", cell_padding=0)

    def on_mount(self) -> None:
        for name, width in _COLUMNS.items():
            self.add_column(name.capitalize(), key=name, width=width + 1)

    def show(self, live: Sequence[EpisodeView], ended: Sequence[EpisodeView]) -> None:
        """Rows are keyed by episode, so the cursor stays with its episode while others come and go."""
        self.border_title = f"Episodes: {len(live)} running"
        rows = {str(episode.id): _cells(episode) for episode in (*live, *ended)}
        selected = self.ordered_rows[self.cursor_row].key.value if self.row_count and self.cursor_row else None
        for key in [key for key in self.rows if key.value not in rows]:
            self.remove_row(key)
        for episode_id, cells in rows.items():
            if episode_id not in self.rows:
                self.add_row(*cells, key=episode_id)
            for column, old, new in zip(_COLUMNS, self.get_row(episode_id), cells, strict=True):
                if old != new:
                    self.update_cell(episode_id, column, new)
        places = {episode_id: place for place, episode_id in enumerate(rows)}
        self.sort("id", key=lambda cell: places[cell.plain])
        if selected is not None and selected in rows and self.get_row_index(selected) != self.cursor_row:
            self.move_cursor(row=self.get_row_index(selected))


def _cells(episode: EpisodeView) -> list[Text]:
    lasted = "" if episode.ending and not episode.ended else duration((episode.ended or time.time()) - episode.began)
    reward = "" if episode.reward is None else f"{episode.reward:g}"
    return [
        Text(str(episode.id)),
        Text(episode.kind),
        Text(one_line(episode.task), no_wrap=True, overflow="ellipsis"),
        Text(episode.ending or episode.phase, "yellow" if not episode.ending else "red" if episode.error_class else ""),
        Text(str(episode.turns)),
        Text(lasted),
        Text(reward, "bold green" if episode.reward else ""),
    ]
