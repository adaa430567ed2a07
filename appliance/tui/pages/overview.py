"""Is it learning, is the signal sound, and what is it waiting for?"""

from collections import Counter
from collections.abc import Callable, Mapping

import psutil
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal

from appliance.machine.usage import GpuUse, gpu_use
from appliance.store.browser import GroupView
from appliance.store.describe import duration, setup_detail
from appliance.store.views import StepView
from appliance.tui.formatting import LEGEND, change, number, size, trend
from appliance.tui.page import Keys, Page
from appliance.tui.pages.group import Group
from appliance.tui.pages.step import GROUP_COLUMNS, Step, group_cells, group_note, open_extreme
from appliance.tui.run_state import WatchedRun
from appliance.tui.widgets.chart import Chart
from appliance.tui.widgets.panel import Panel, fitted
from appliance.tui.widgets.table import Cells, Rows, Table
from appliance.utils.text import one_line

_PHASES = {"sandbox": "starting", "grading": "grading"}


class Overview(Page):
    DEFAULT_CSS = """
    Overview Horizontal { height: 52%; max-height: 22; }
    Overview #curve { width: 1fr; }
    Overview #health { width: 34%; min-width: 32; max-width: 56; }
    """
    HINTS = (
        ("←→", "step"),
        ("enter", "open"),
        ("w", "worst diff"),
        ("p", "pause"),
        ("a", "alerts"),
        ("f", "newest"),
        ("/", "filter"),
        ("c", "checkpoint"),
        ("S", "stop"),
        ("r", "runs"),
    )
    crumb = "Overview"

    def __init__(self, watched: WatchedRun) -> None:
        super().__init__(watched)
        self._chart = Chart({})
        self._drawn: object = None
        self._listed: object = None
        self._groups: list[GroupView] = []
        self._usual: Mapping[str, float] = {}
        self._groups_are_live = False
        self._machine = Text()
        self._curve = Panel(lambda width, height: self._chart.draw(width, height), "Reward", "curve")
        self._health = Panel(self._health_lines, "Health", "health")
        self._now = Panel(self._now_lines, name="now")
        # The first row stands for the whole step.
        rows = Rows[GroupView | StepView](
            GROUP_COLUMNS,
            self._cells,
            lambda row: row.id if isinstance(row, GroupView) else None,
            lambda row: f"{row.task} {group_note(row)}" if isinstance(row, GroupView) else "",
            lambda row: isinstance(row, GroupView) and (row.mean or 0) < 1,
        )
        self._table = self.main = Table("Groups", rows, "No group has been played yet.")

    def compose(self) -> ComposeResult:
        yield from (Horizontal(self._curve, self._health), self._now, self._table)

    def load(self) -> None:
        watched, step = self.watched, self.watched.step
        if (drawn := (watched.edition, watched.evals, step, watched.run.checkpoint_step)) != self._drawn:
            self._drawn = drawn
            self._draw(step)
        if watched.cursor is None and watched.run.pid:
            self._listed, self._usual = None, {}
            self._list(f"Under way   {LEGEND}", self.store.open_groups(), step)
        elif step != self._listed or not step:
            self._listed, groups = step, self.store.groups_of(step.step) if step else []
            self._usual = self.store.usual_rewards([group.task for group in groups], step.step if step else 0)
            self._list(f"Step {step.step}   {LEGEND}" if step else "Groups", groups, step)
        if (height := 3 if watched.run.pid else 1 + bool(watched.run.model)) != self._now.size.height:
            self._now.styles.height = height
        self._now.redraw()
        if watched.run.pid:
            self.in_background(gpu_use, self._show_machine)

    def keys(self) -> Keys:
        def extreme(key: str) -> None:
            step = self.watched.step
            open_extreme(self, self.store.groups_of(step.step) if step else self._groups, key)

        return {**self.cursor_keys(), "enter": self._open, "w": lambda: extreme("w"), "b": lambda: extreme("b")}

    def task_in_view(self) -> str | None:
        return row.task if isinstance(row := self._table.selected, GroupView) else None

    def _open(self) -> None:
        if row := self._table.selected:
            self.ui.open(Group(self.watched, row.id) if isinstance(row, GroupView) else Step(self.watched))

    def _list(self, title: str, groups: list[GroupView], step: StepView | None) -> None:
        chosen = self._table.selected
        if self._listed is None and isinstance(chosen, GroupView) and self._groups_are_live and self._table.touched:
            # The group under the cursor stays, though a step has taken it.
            groups = sorted(
                {chosen.id: self.store.group(chosen.id), **{g.id: g for g in groups}}.values(), key=lambda g: g.id
            )
        self._groups, self._groups_are_live = groups, self._listed is None
        self._table.entitle(title)
        self._table.show([*([step] if step else []), *groups])
        if not self._table.touched:
            self._table.select(None)

    def _cells(self, row: GroupView | StepView) -> Cells:
        if isinstance(row, GroupView):
            return group_cells(row, self._usual)
        signal = f"{row.mixed_groups}/{row.groups} with signal"
        return [
            Text(f"{'last:' if self._groups_are_live else 'all of'} step {row.step}", "bold"),
            f"{row.episodes} scored",
            f"{row.reward:.2f}",
            "",
            "",
            "",
            signal,
        ]

    def _draw(self, step: StepView | None) -> None:
        watched = self.watched
        rewards = {each.step: each.reward for each in watched.steps}
        held_out = {each.step: each.rate for each in watched.evals if each.episodes}
        self._chart = Chart(
            rewards, step.step if step else None, held_out, marks=dict.fromkeys(watched.checkpoints(), "c")
        )
        fall = change(step.reward - rewards[step.step - 1]) if step and step.step - 1 in rewards else None
        title = f"Reward {step.reward:.2f} at step {step.step}{f' ({fall})' if fall else ''}" if step else "Reward"
        rates = [f"{rate:.0%}" for rate in held_out.values()]
        shown = rates[:1] + rates[1:][-1:]
        if (cold := watched.run.cold_eval) and cold.episodes:
            shown.insert(0, f"cold {cold.solved / cold.episodes:.0%}")
        self._curve.entitle(title, f"◆ held-out {' → '.join(shown)}" * bool(shown))
        self._curve.redraw()
        self._health.redraw()

    def _health_lines(self, width: int, height: int) -> list[Text]:
        place, tally = self.watched.place, self.store.tally
        if not (steps := self.watched.steps[max(0, place + 1 - max(1, width - 23)) : place + 1]):
            return [Text(" After the first step.", "dim")]

        def metric(name: str) -> Callable[[StepView], float | None]:
            return lambda step: step.metrics.get(name)

        figures: list[tuple[str, str, Callable[[StepView], float | None]]] = [
            ("with signal", ".0%", lambda step: step.mixed_groups / max(1, step.groups)),
            ("infra errors", ".1%", lambda step: (each := tally(step.step)).share(each.outcomes["infra error"])),
            ("hit a limit", ".0%", lambda step: (each := tally(step.step)).share(each.limited)),
            ("entropy", ".3g", metric("entropy")),
            ("grad norm", ".3g", metric("grad_norm")),
            ("logprob gap", ".2g", metric("logprob_gap")),
            ("clipped", ".1%", metric("clip_fraction")),
            ("staleness", ".0f", metric("staleness")),
            (
                "mean turns",
                ".1f",
                lambda step: step.metrics["turns"] / step.episodes if "turns" in step.metrics else None,
            ),
            ("loss", ".2g", metric("loss")),
            ("KL", ".2g", metric("kl")),
            ("step seconds", ".0f", lambda step: step.ended - step.began),
            ("spent waiting", ".0%", lambda step: (step.batched - step.began) / (step.ended - step.began or 1)),
        ]
        lines = []
        for name, form, figure in figures:
            values = list(map(figure, steps))
            if any(each is not None for each in values):
                # A share is drawn from zero, so that a wobble of a tenth of a percent does not look like a swing.
                shape = trend(values, 0, max(0.1, *filter(None, values), 0)) if form.endswith("%") else trend(values)
                lines.append(Text.assemble(f" {name:<13}", fitted(number(values[-1], form), 7, right=True), " ", shape))
        return lines[:height]

    def _now_lines(self, width: int, _height: int) -> list[Text]:
        alerts, newest = self.store.alert_count()
        alert = (
            Text(f" ! {alerts} alert{'s' * (alerts > 1)}: {one_line(newest, 400)}", "yellow")
            if alerts
            else Text(" No alerts.", "dim")
        )
        run = self.watched.run
        model = [Text(f" The trained model is in {one_line(run.model, 400)}")] if run.model else []
        lines = [self._doing(), self._machine, alert] if run.pid else [*model, alert]
        return [fitted(line, width) for line in lines]

    def _doing(self) -> Text:
        watched, pulse = self.watched, self.watched.pulse
        phases: Counter[str] = Counter()
        for key, phase in self.store.live_phases().items():
            doing = pulse.episodes.get(key) if pulse else None
            phases[_PHASES.get(phase) or ("sampling" if doing and doing.sampling else "in tools")] += 1
        usual = f" of ~{duration(watched.usual_seconds)}" if watched.usual_seconds else ""
        line = Text(" ").append(one_line(watched.run.activity if watched.run.state != "paused" else "Paused"), "bold")
        line.append(f" {duration(watched.seconds_in_step)}{usual}" * (watched.run.state == "running"))
        line.append("".join(f" · {count} {phase}" for phase, count in sorted(phases.items())))
        return line.append(
            "".join(f" · {one_line(setup_detail(each))}" for each in watched.setup if each.state == "background")
        )

    def _show_machine(self, gpus: list[GpuUse]) -> None:
        line, roles = Text(" "), self.watched.gpu_roles
        for role in ("both", "train", "serve"):
            if ours := [gpu for gpu in gpus if roles.get(gpu.index) == role]:
                fullest = max(ours, key=lambda gpu: gpu.used_bytes)
                line.append("GPU" if role == "both" else role, "bold")
                line.append(f" {' '.join(str('?' if gpu.percent is None else gpu.percent) for gpu in ours)}% ")
                line.append(f"{size(fullest.used_bytes)}/{size(fullest.total_bytes)}  ")
        line.append("CPU", "bold").append(f" {psutil.cpu_percent():.0f}%  ")
        self._machine = line.append("RAM", "bold").append(f" {psutil.virtual_memory().percent:.0f}%")
        self._now.redraw()
