"""Evaluations and checkpoints in a real run folder, without the training that would make them."""

import json

from appliance.evaluation.conditions import record_conditions, score_conditions
from appliance.evaluation.task_digests import task_digests
from appliance.recipe.loading import load_recipe
from appliance.records import Ending, Episode, Task


def played(store, rewards, step=0):
    """A group for each task. Its reward may be a list, for several samples. None is an episode without a score."""
    groups = [store.begin_group("eval", Task(f"t{n}", ""), 0, step) for n in range(len(rewards))]
    for group, samples in zip(groups, rewards, strict=True):
        for sample, reward in enumerate(samples if isinstance(samples, list) else [samples]):
            ending = Ending.INFRA_ERROR if reward is None else Ending.FINISHED
            group.episodes.append(Episode(store.begin_episode(group, sample), ending=ending, reward=reward))
            store.end_episode(group.episodes[-1], None)
    return groups


def held_out(count):
    return [Task(f"t{n}", f"Problem {n}") for n in range(count)]


def evaluated(store, step, rewards, *words, tasks=None):
    """Store an evaluation as a run does. `words` are its settings."""
    digests = task_digests(tasks or held_out(len(rewards)))
    record_conditions(store, step, score_conditions(load_recipe("starter", words), digests), digests)
    groups = played(store, rewards, step)
    store.add_eval(step, groups, sum(len(group.episodes) for group in groups), 0)


def safetensors(data):
    header = json.dumps({"w": {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}}).encode()
    return len(header).to_bytes(8, "little") + header + data


def saved(folder, store, step, weights=b"weights"):
    """A whole checkpoint, which the store knows of."""
    (path := folder.checkpoint(step)).mkdir(parents=True)
    for name in ("weights", "optimizer"):
        (path / f"{name}.safetensors").write_bytes(safetensors(weights))
    (path / "checkpoint.json").write_text(json.dumps({"format": 1, "step": step}))
    store.set(checkpoint_step=step)
    return path


def weights_in(checkpoint):
    data = (checkpoint / "weights.safetensors").read_bytes()
    return data[8 + int.from_bytes(data[:8], "little") :]
