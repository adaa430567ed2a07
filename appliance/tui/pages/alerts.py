"""The page of alerts."""

from textual.app import ComposeResult

from appliance.store.views import AlertView
from appliance.tui.formatting import local_time
from appliance.tui.page import Page, PageHost
from appliance.tui.widgets.pager import Pager, lines_of
from appliance.tui.widgets.panel import KeyMap
from appliance.tui.widgets.table import Column, Table, TableSpec
from appliance.utils.text import with_launch_command

_ALERT_TABLE = TableSpec[AlertView](
    columns=[Column("time", 15), Column("rule", 13), Column("message", 20, grow=1)],
    cells=lambda alert: [local_time(alert.time), alert.rule, alert.message],
    key=lambda alert: alert.id,
    search_text=lambda alert: f"{alert.rule} {alert.message[:2000]}",
)


class AlertsPage(Page):
    """A list of the run's alerts, the newest first, with the selected one's message in full."""

    HINTS = (("J K", "scroll the message"), ("/", "filter"), ("esc", "back"))
    IS_TRANSIENT = True
    label = "Alerts"

    def __init__(self, host: PageHost) -> None:
        super().__init__(host)
        self._shown_count: int | None = None
        self._table = self.main = Table("Alerts", _ALERT_TABLE, "There are none.", on_move=self._show_message)
        self._message = Pager("Message")

    def compose(self) -> ComposeResult:
        yield self._table
        yield self._message

    def load(self) -> None:
        count, _ = self.store.alert_count()
        if count == self._shown_count:
            return
        self._shown_count = count
        previous = self._table.selected
        self._table.show(self.store.alerts()[::-1])
        if self._table.selected != previous:
            self._show_message()

    def keys(self) -> KeyMap:
        return {"J": lambda: self._message.move(5), "K": lambda: self._message.move(-5)}

    def _show_message(self) -> None:
        alert = self._table.selected
        self._message.show(lines_of(with_launch_command(alert.message)) if alert else [], from_top=True)
