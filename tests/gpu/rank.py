"""One rank of a short training: `python -m tests.gpu.rank FOLDER RANK`, with its settings in the folder."""

import pickle
import sys
from pathlib import Path

import torch

from appliance.trainers.embedded.worker import checkpoints
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.embedded.worker.ranks import Ranks
from appliance.trainers.embedded.worker.weights import changed_weights
from appliance.trainers.protocol import Command
from tests.support.training import SEGMENTS

STEP = Command("train", 1, tuple(SEGMENTS), 5)


def flat_weights(learner):
    return torch.cat([weight.flatten().cpu() for _, weight in changed_weights(learner.model)])


def resume_and_step(settings, ranks):
    """Take a step from the checkpoint in the settings' folder. Returns its metrics, and how the weights moved."""
    learner = Learner(settings, ranks)
    step = checkpoints.restore(learner, settings)
    before = flat_weights(learner)
    metrics = learner.train(STEP)
    if ranks.count > 1:
        checkpoints.save(learner, settings, step + 1)
    return metrics, flat_weights(learner) - before


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    settings = pickle.loads((folder / "settings.pickle").read_bytes())
    if (device := settings.devices[rank]) != "cpu":
        torch.cuda.set_device(device)
    result = resume_and_step(settings, Ranks(rank, len(settings.devices), device, f"{folder}/ranks.store"))
    torch.save(result, folder / f"rank-{rank}.pt")
    torch.distributed.destroy_process_group()
