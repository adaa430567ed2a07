"""What a trial run's store and files prove. Each function says what it found, or raises with what is wrong."""

from collections.abc import Sequence
from pathlib import Path

from appliance.errors import InfraError
from appliance.store.views import EpisodeView, StepView
from appliance.trainers.model.tensors import tensors_in

# Mean nats a token. In bfloat16, the two sides use different kernels.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05}


def trained(steps: Sequence[StepView]) -> str:
    for step in steps:
        if not step.mixed_groups:
            raise InfraError(
                f"Step {step.step} did not train: in each group, all episodes had the same reward.",
                "Raise train.groups, or choose a model that solves some of the tasks. If the default model solves "
                "none, `appliance episodes` shows what it wrote.",
            )
        if not step.metrics.get("grad_norm", 0) > 0:
            raise InfraError(f"The gradient of step {step.step} is zero, although rewards differed.")
    return "; ".join(
        f"step {step.step}: reward {step.reward:.2f}, gradient norm {step.metrics['grad_norm']:.3g}" for step in steps
    )


def synced(step: StepView, episodes: Sequence[EpisodeView]) -> str:
    """`episodes` are those of `step`."""
    versions = {episode.version for episode in episodes if episode.version is not None}
    if versions != {step.step - 1}:
        raise InfraError(f"Step {step.step} was sampled with the weights of steps {sorted(versions)}.")
    return f"step {step.step} was sampled with the weights of step {step.step - 1}"


def agreeing(steps: Sequence[StepView], precision: str) -> str:
    gaps = [step.metrics.get("logprob_gap", float("nan")) for step in steps]
    found = ", ".join(f"{gap:.2g} at step {step.step}" for step, gap in zip(steps, gaps, strict=True))
    found = f"engine and trainer differ by {found}; the limit is {TOLERANCES[precision]:g} nats a token"
    if not all(gap <= TOLERANCES[precision] for gap in gaps):
        later = "They agreed before, so the engine did not get the trained weights."
        first = "They do not compute the same model."
        raise InfraError(f"The {found}. {later if gaps[0] <= TOLERANCES[precision] else first}")
    return found


def resumed(before: Sequence[StepView], after: Sequence[StepView], precision: str) -> str:
    """A trainer that did not restore its checkpoint has the earlier steps voided and trained again."""
    if list(after[:-1]) != list(before):
        raise InfraError(f"The run did not go on from step {before[-1].step}.")
    return f"went on from step {before[-1].step}; {trained(after[-1:])}; {agreeing(after[-1:], precision)}"


def moved(earlier: Path, later: Path) -> str:
    """Both are exports, which were checked against the original when they were written."""
    old, new = tensors_in(earlier), tensors_in(later)
    changed = sum(any(map(bytes.__ne__, each.chunks(), new[name].chunks())) for name, each in old.items())
    if not changed:
        raise InfraError("The exports of two steps have the same weights.", "If you set train.lr, raise it.")
    return f"{len(old)} tensors, complete and finite; the next step changed {changed} of them"
