"""The trainer back ends by name, and which of them a recipe gets."""

from appliance.errors import UserError
from appliance.machine.detect import Machine
from appliance.recipe.schema import Recipe
from appliance.trainers.base import Backend
from appliance.trainers.manifest import DEFAULT_TRAINER
from appliance.utils.plugins import load_plugin
from appliance.utils.text import did_you_mean, one_line

BACKENDS = {
    "embedded": "appliance.trainers.embedded.backend:EmbeddedBackend",
    "slime": "appliance.trainers.slime.backend:SlimeBackend",
}
_AUTO = "auto"


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        choices = [_AUTO, *BACKENDS]
        raise UserError(
            f"train.trainer = {one_line(name)!r} is unknown.{did_you_mean(name, choices)}",
            f"Use one of {', '.join(choices)}.",
        )
    backend: Backend = load_plugin("train.trainer", name, BACKENDS)()
    return backend


def backend_of(planned: Recipe) -> Backend:
    """The back end of a recipe that has been planned. If that still says `auto`, it has the default one."""
    return backend_named(DEFAULT_TRAINER if planned.train.trainer == _AUTO else planned.train.trainer)


def choose_backend(recipe: Recipe, machine: Machine, earlier: Recipe | None = None) -> Backend:
    """The back end for a recipe on a machine. Under `auto`, a run keeps that of its `earlier` recipe."""
    if recipe.train.trainer != _AUTO:
        return backend_named(recipe.train.trainer)
    if earlier:
        return backend_of(earlier)
    for backend in map(backend_named, BACKENDS):
        if backend.is_preferred(recipe, machine):
            return backend
    return backend_named(DEFAULT_TRAINER)
