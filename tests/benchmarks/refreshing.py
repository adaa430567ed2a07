"""Does a run that makes its own tasks get more mixed groups than one on the fixed gym, and as good a held-out score?

    bash launch.sh benchmark refreshing GYM_RECIPE [--seeds 0 1 2] [--parallel 2] [key=value ...]

Each seed has one run on the fixed gym and one with tasks.refresh_every = 1, of the same number of episodes. All start
from one warm model, and each is evaluated after its last step. None plays a task that the warm start demonstrated,
since a group on it is mixed when the model half remembers the answer. So the gym needs more tasks than that.

The 95% intervals come from resampling the seeds, and with them the steps for the mixed share, or the held-out tasks for
the score. Runs are kept, so the benchmark goes on where it was interrupted.
"""

import argparse
import json
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from random import Random
from statistics import fmean, quantiles
from typing import NamedTuple

from appliance.rollout.task_pool import NEW
from appliance.rollout.task_sampler import REDRAWN
from appliance.store.folder import run_folder
from appliance.store.made_tasks import group_outcomes, made_tasks
from appliance.store.reader import Reader
from appliance.store.warm_start import WarmStartFolder
from tests.support.commands import appliance

ARMS = {"fixed": 0, "refreshed": 1}
DAY = 86400


class Result(NamedTuple):
    """One run's share of mixed groups by step, its held-out score by task, and its groups."""

    shares: list
    scores: dict
    groups: list


def train(recipe, name, settings):
    folder = run_folder(name)
    if not (folder.path / "model").exists():
        appliance("up", recipe, f"run.name={name}", "eval.enabled=false", *settings, "--no-tui", timeout=DAY)
    return folder


def held_out_scores(*model):
    tasks = json.loads(appliance("eval", *model, "--json", timeout=DAY).stdout)["tasks"]
    return {task: count["solved"] / count["scored"] for task, count in tasks.items()}


def warm_start(recipe, settings):
    """The run that makes it takes the least step that it can, which nothing uses."""
    least = ["train.steps=1", "train.groups=1", "train.group_size=2", "train.updates_per_step=1", "health.pilot=false"]
    return WarmStartFolder(train(recipe, "refreshing-warm", [*settings, *least]))


def measure(recipe, seed, arm, settings):
    own = [f"train.seed={seed}", f"tasks.refresh_every={ARMS[arm]}"]
    folder = train(recipe, f"refreshing-{arm}-{seed}", [*settings, *own])
    with Reader(folder) as reader:
        shares = [step.mixed_groups / step.groups for step in reader.steps()]
        groups = group_outcomes(reader)
        made = len(made_tasks(reader))
    scores = held_out_scores(folder.name)
    print(f"{arm} seed {seed}: {fmean(shares):.1%} mixed, {fmean(scores.values()):.1%} held out, {made} made")
    return Result(shares, scores, groups)


def figures(results, seeds, steps, tasks):
    """The means of these seeds, steps and tasks, with the format of each."""
    mixed = {arm: fmean(results[seed, arm].shares[step] for seed, step in steps) for arm in ARMS}
    score = {arm: fmean(results[seed, arm].scores[task] for seed in seeds for task in tasks) for arm in ARMS}
    return {
        **{(f"mixed, {arm}", ".1%"): mixed[arm] for arm in ARMS},
        ("mixed, ratio", ".2f"): mixed["refreshed"] / mixed["fixed"],
        **{(f"held out, {arm}", ".1%"): score[arm] for arm in ARMS},
        ("held out, difference", "+.1%"): score["refreshed"] - score["fixed"],
    }


def print_figures(results, seeds):
    tasks = sorted(set.intersection(*(set(result.scores) for result in results.values())))
    steps = range(len(results[seeds[0], "fixed"].shares))
    random = Random(0)
    resampled = []
    for _ in range(4000):
        some_seeds = random.choices(seeds, k=len(seeds))
        some_steps = [(seed, step) for seed in some_seeds for step in random.choices(steps, k=len(steps))]
        resampled.append(figures(results, some_seeds, some_steps, random.choices(tasks, k=len(tasks))))
    for (name, form), value in figures(results, seeds, list(product(seeds, steps)), tasks).items():
        low, *_, high = quantiles((each[name, form] for each in resampled), n=40)
        print(f"{name}: {value:{form}} ({low:{form}} to {high:{form}})")


def print_draws(results):
    mixed = defaultdict(list)
    for (_, arm), result in results.items():
        for group in result.groups:
            draw = {NEW: "new tasks", REDRAWN: "replays"}.get(group.epoch, "the gym's tasks")
            mixed[arm, draw].append(0 < group.solved < group.scored)
    for (arm, draw), each in sorted(mixed.items()):
        print(f"{arm}, {draw}: {sum(each)} of {len(each)} groups mixed")


def compare(recipe, seeds, settings, parallel):
    warm = warm_start(recipe, settings)
    shown = sorted({json.loads(line)["task"] for line in warm.demonstrations.read_bytes().splitlines()})
    settings = [*settings, f"model.name={warm.model}", "warm_start.demonstrations=0"]
    settings.append(f"tasks.exclude={json.dumps(shown)}")
    os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // parallel))
    with ThreadPoolExecutor(parallel) as pool:
        runs = {case: pool.submit(measure, recipe, *case, settings) for case in product(seeds, ARMS)}
        start = pool.submit(held_out_scores, recipe, *settings)
    results = {case: run.result() for case, run in runs.items()}
    print(f"held out, warm model: {fmean(start.result().values()):.1%} of {len(start.result())} tasks")
    print_figures(results, seeds)
    print_draws(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--parallel", type=int, default=2)
    arguments = parser.parse_intermixed_args()
    compare(arguments.recipe, arguments.seeds, arguments.settings, arguments.parallel)
