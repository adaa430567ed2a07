"""Logits at the trained positions alone give the losses and gradients that Slime's own do."""

import numpy as np
import pytest

from tests.slime.one_update import flags_for, narrow_model, train_cases

TWO_RANKS = "gpus.train=2 slime.context_parallel=1 slime.tensor_parallel="
PIPELINE = "--pipeline-model-parallel-size 2"
# Whether the embedding is tied, the recipe's settings, and more flags.
LAYOUTS = {
    "data parallel": (True, f"{TWO_RANKS}1", ""),
    "tensor parallel": (True, f"{TWO_RANKS}2 train.temperature=0.7", ""),
    "tensor parallel, untied, with an entropy bonus": (False, f"{TWO_RANKS}2", "--entropy-coef 0.1"),
    "pipeline parallel": (True, f"{TWO_RANKS}1 train.ratio=sequence", PIPELINE),
    "pipeline parallel, untied": (False, f"{TWO_RANKS}1 train.temperature=0.7", f"{PIPELINE} --entropy-coef 0.1"),
}


@pytest.fixture(scope="module")
def trained(cpu_stack, real_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logits")
    models = {tied: narrow_model(folder / str(tied), real_model, 512, tied) for tied in (True, False)}
    cases = []
    for tied, settings, more in LAYOUTS.values():
        flags = flags_for(models[tied], "model.context=2048", "train.kl=0.1", *settings.split()) + more.split()
        # A slice holds 7 or 14 positions, and the second sample is padding.
        case = {"flags": flags, "lengths": [70, 2, 41], "share": 0.5, "logits_at_once": 7 * 512, "gradients": True}
        cases += [case | {"stock": stock} for stock in (True, False)]
    found = train_cases(cpu_stack, folder, cases)
    return dict(zip(LAYOUTS, zip(found[::2], found[1::2], strict=True), strict=True))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_losses_and_gradients_equal_those_of_stock_slime(trained, layout):
    stock_ranks, our_ranks = trained[layout]
    assert len(our_ranks) == 2 and our_ranks[-1]["metrics"]["kl_loss"] > 0.01
    worst = 0
    for stock, ours in zip(stock_ranks, our_ranks, strict=True):
        assert ours["metrics"] == pytest.approx(stock["metrics"], rel=1e-5, abs=1e-7)
        assert ours["gradients"].keys() == stock["gradients"].keys()
        for name, expected in stock["gradients"].items():
            worst = max(
                worst, np.linalg.norm(np.subtract(ours["gradients"][name], expected)) / np.linalg.norm(expected)
            )
    print(f"{layout}: the gradients differ by at most {worst:.1e}")
    assert worst < 1e-5
