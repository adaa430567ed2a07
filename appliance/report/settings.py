"""Where a recipe and the environment say to report."""

import os
import re

from appliance.errors import UserError
from appliance.recipe.schema import ReportConfig
from appliance.utils.text import one_line

KEY = "WANDB_API_KEY"
TITLES = {"wandb": "Weights & Biases", "tensorboard": "TensorBoard"}
_CLIENT_MODES = {"offline": "offline", "dryrun": "offline", "disabled": "off"}


def api_key() -> str:
    return os.environ.get(KEY, "").strip()


def wandb_mode(report: ReportConfig) -> str:
    """`online`, `offline` or `off`."""
    if report.wandb != "auto":
        return report.wandb
    return _CLIENT_MODES.get(os.environ.get("WANDB_MODE", "").strip().lower(), "online" if api_key() else "off")


def wandb_project(report: ReportConfig) -> str:
    return report.project or os.environ.get("WANDB_PROJECT") or "appliance"


def chosen_sinks(report: ReportConfig) -> list[str]:
    wanted = {"wandb": wandb_mode(report) != "off", "tensorboard": report.tensorboard}
    return [name for name, on in wanted.items() if on]


def check_wandb(report: ReportConfig) -> None:
    mode, project = wandb_mode(report), wandb_project(report)
    if mode == "online" and not api_key():
        raise UserError(f"report.wandb is online, but {KEY} is not set.", "Set it, or use report.wandb=offline.")
    if mode != "off" and not re.fullmatch(r"[^/\\#?%:]{1,128}", project):
        raise UserError(
            f"{one_line(project)!r} cannot name a W&B project.",
            "Set report.project to at most 128 characters, without / \\ # ? % or :.",
        )
