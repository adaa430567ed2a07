"""Does a starter recipe learn, and is it the reward that teaches it?

    bash launch.sh benchmark starter_learning [--recipe NAME] [--seeds 0 1] [--only real|shuffled] [key=value ...]

Each seed is trained twice: as shipped, and with the rewards shuffled inside each group before advantages are computed.
The control keeps every group's share of successes, and loses which episode earned them. Evaluation is never shuffled.
"""

import argparse
import multiprocessing
import os
import time
from contextlib import suppress
from random import Random

import psutil

from appliance.recipe.loading import dump_recipe, load_recipe
from appliance.rollout import advantages
from appliance.store.folder import run_folder
from appliance.store.reader import Reader
from appliance.supervisor.main import main as supervise


def train(folder, shuffled, seed):
    if shuffled:
        real, random = advantages.group_advantages, Random(seed)
        advantages.group_advantages = lambda rewards, *options: real(random.sample(rewards, len(rewards)), *options)
    supervise(folder, os.open(folder.path / "lock", os.O_CREAT))


def memory(pid):
    """Proportional set sizes, so that a page that many processes share counts once."""
    total = 0
    with suppress(psutil.Error):
        for process in [parent := psutil.Process(pid), *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def measure(recipe, kind, seed, settings):
    folder = run_folder(f"benchmark-{kind}-{seed}-{time.strftime('%H%M%S')}")
    folder.create()
    folder.recipe.write_text(dump_recipe(load_recipe(recipe, [*settings, f"train.seed={seed}"])))
    process = multiprocessing.Process(target=train, args=(folder, kind == "shuffled", seed))
    process.start()
    peak = 0
    while process.is_alive():
        peak = max(peak, memory(process.pid))
        process.join(5)
    with Reader(folder) as reader:
        run = reader.run()
        if run.state != "finished":
            raise SystemExit(f"The run {run.name} {run.state}. {run.error}")
        before, after = reader.evals()
        minutes = (run.ended - run.started) / 60
    print(
        f"{kind:<9} seed {seed}: {before.rate:.1%} -> {after.rate:.1%} of {after.episodes} episodes, "
        f"{minutes:.1f} minutes, {peak / 2**30:.1f} GiB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--recipe", default="starter")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--only", choices=["real", "shuffled"])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for kind in [arguments.only] if arguments.only else ["real", "shuffled"]:
            measure(arguments.recipe, kind, seed, arguments.settings)
