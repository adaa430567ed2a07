"""Does a run survive the death of any of its processes, at any moment?

    bash launch.sh benchmark chaos [--seed 0] [--rounds 9]

A round is six kills. tests/support/chaos.py has the run and the audit, and the tests play one round.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from appliance.recipe.loading import load_recipe
from appliance.trainers.model.download import model_folder
from tests.support.chaos import Chaos
from tests.support.models import save_tiny_model

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name) / "model").mkdir()
        model = save_tiny_model(folder, "llama", model_folder(load_recipe("starter").model, lambda *_: None))
        print(Chaos(Path(name), model, arguments.seed).run(arguments.rounds, partial(print, flush=True)))
