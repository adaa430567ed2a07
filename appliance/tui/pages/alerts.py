"""Every alert in full, the newest first."""

from textual.app import ComposeResult

from appliance.store.views import AlertView
from appliance.tui.formatting import clock
from appliance.tui.page import Keys, Page
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.pager import Pager, lines_of
from appliance.tui.widgets.table import Column, Rows, Table
from appliance.utils.text import as_launched

_ALERTS = Rows[AlertView](
    [Column("time", 15), Column("rule", 13), Column("message", 20, grow=1)],
    lambda alert: [clock(alert.time), alert.rule, alert.message],
    lambda alert: alert.id,
    lambda alert: f"{alert.rule} {alert.message[:2000]}",
)


class Alerts(Page):
    HINTS = (("J K", "scroll the message"), ("/", "filter"), ("esc", "back"))
    crumb = "Alerts"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self._count = -1
        self._table = self.main = Table("Alerts", _ALERTS, "There are none.", self._describe)
        self._message = Pager("Message")

    def compose(self) -> ComposeResult:
        yield from (self._table, self._message)

    def load(self) -> None:
        if (count := self.store.alert_count()[0]) != self._count:
            self._count, before = count, self._table.selected
            self._table.show(self.store.alerts()[::-1])
            if self._table.selected != before:
                self._describe()

    def keys(self) -> Keys:
        return {"J": lambda: self._message.move(5), "K": lambda: self._message.move(-5)}

    def _describe(self) -> None:
        alert = self._table.selected
        self._message.show(lines_of(as_launched(alert.message)) if alert else [], from_top=True)
