"""Slime's figures, on their way from a training rank to the driver, and under the names that both trainers use."""

import json
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from appliance.errors import InfraError
from appliance.trainers.protocol import NOT_FINITE, NOT_FINITE_FIX
from appliance.trainers.slime.worker.batches import Row, real_episodes

_FILE = "metrics.jsonl"
_MEANS = {
    "train/entropy_loss": "entropy",
    "train/pg_clipfrac": "clip_fraction",
    "train/kl_loss": "kl",
    "train/train_rollout_logprob_abs_diff": "logprob_gap",
    "train/tis_clipfrac": "importance_clip_fraction",
}
_SPEEDS = {"perf/actor_train_tflops": "tflops", "perf/actor_train_tok_per_s": "train_tokens_per_second"}


def numbers(figures: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(each) for name, each in figures.items() if isinstance(each, Real) or hasattr(each, "item")}


def record(folder: Path, figures: Mapping[str, float]) -> None:
    with (folder / _FILE).open("a") as file:
        file.write(json.dumps(figures) + "\n")


def collect(
    folder: Path, parts: Sequence[Sequence[Row]], denominator: int, sum_tokens: bool = False
) -> dict[str, float]:
    """The figures of the step that has just been trained."""
    path = folder / _FILE
    records = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    path.unlink(missing_ok=True)
    updates = [each for each in records if "train/loss" in each]
    if len(updates) != len(parts):
        raise InfraError(f"Slime reported {len(updates)} updates for a batch of {len(parts)}.")
    if not all(math.isfinite(each[name]) for each in updates for name in ("train/loss", "train/grad_norm")):
        raise InfraError(NOT_FINITE, NOT_FINITE_FIX)
    found = {
        "loss": fmean(each["train/loss"] for each in updates),
        "grad_norm": fmean(each["train/grad_norm"] for each in updates),
        "lr": updates[-1]["train/lr-pg_0"],
        "updates": len(updates),
        "trained_tokens": sum(sum(row.loss_mask) for rows in parts for row in rows),
        "computed_tokens": sum(len(row.tokens) for rows in parts for row in rows if any(row.loss_mask)),
    }
    # Slime divides every sum by the loss's denominator, which also counts what it was not given.
    scale = denominator / max(1, found["trained_tokens"] if sum_tokens else real_episodes(parts))
    for theirs, ours in _MEANS.items():
        if theirs in updates[0]:
            found[ours] = scale * fmean(each[theirs] for each in updates)
    return found | {ours: each[theirs] for each in records for theirs, ours in _SPEEDS.items() if theirs in each}
