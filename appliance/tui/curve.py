"""Training reward by step, with the held-out results on the same axes."""

import math
from collections.abc import Sequence

from textual_plot import HiResMode, PlotWidget

from appliance.store.views import EvalView


class RewardCurve(PlotWidget, can_focus=False):
    def __init__(self) -> None:
        super().__init__(allow_pan_and_zoom=False)
        self.border_title = "Reward by step"
        self.border_subtitle = "line: training   ◆ held-out"
        self._shown: object = None

    def on_mount(self) -> None:
        self.margin_left, self.margin_top, self.margin_bottom = 5, 0, 1

    def show(self, rewards: dict[int, float], evals: Sequence[EvalView], total_steps: int) -> None:
        if self._shown == (shown := (rewards, evals, total_steps)):
            return
        self._shown = shown
        last = max(total_steps, 1, *rewards)
        self.clear()
        # A point on a limit would be hidden by the frame.
        self.set_xlimits(-0.03 * last, 1.03 * last)
        self.set_ylimits(-0.1, 1.1)
        self.set_xticks(list(range(0, last + 1, math.ceil(last / 10))))
        self.set_yticks([0, 0.5, 1])
        if len(rewards) > 1:
            self.plot(list(rewards), list(rewards.values()), line_style="cyan", hires_mode=HiResMode.BRAILLE)
        elif rewards:
            self.scatter(list(rewards), list(rewards.values()), marker="•", marker_style="cyan")
        if evals:
            self.scatter(
                [each.step for each in evals], [each.rate for each in evals], marker="◆", marker_style="yellow"
            )
