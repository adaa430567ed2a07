"""The toy trainer's back end. Its model is one number: the log-odds of answering with the first of two tokens."""

import json
import os
import shutil
import sys
from dataclasses import dataclass

from appliance.trainers.base import Backend, Plan, TrainerLaunch, TrainerStep


@dataclass(frozen=True, kw_only=True)
class ToyPlan(Plan):
    """The plan of a run that needs no GPU and no packages."""

    trainer = "toy"

    def command(self, folder):
        return [sys.executable, "-P", "-m", "appliance.trainers.toy.worker", str(folder / "trainer.json")]

    def launch(self, folder, model, sockets):
        settings = {"folder": str(folder), "sockets": str(sockets), "model": str(model), "lr": self.recipe.train.lr}
        return TrainerLaunch(self.command(folder), dict(os.environ), settings)

    def steps_after_download(self):
        return [TrainerStep("toy", "Look at the model", self._look)]

    async def _look(self, context):
        return [f"The toy trainer ignores the weights in {context.model.name}."]


class ToyBackend(Backend):
    """A trainer that is just enough to take a real policy-gradient step."""

    name = ToyPlan.trainer

    def plan(self, recipe, machine, folder):
        return ToyPlan(recipe=recipe, machine=machine)

    def checkpoint_damage(self, checkpoint):
        return "" if "logit" in checkpoint.manifest.details else "It has no logit."

    def export(self, job):
        shutil.copy(job.base_model / "config.json", job.out)
        (job.out / "toy.json").write_text(json.dumps(job.checkpoint.manifest.details))
