"""Notes on episode and sandbox settings that are allowed, but are risky or probably not what was meant."""

from appliance.agents.registry import AGENT_PROGRAMS
from appliance.recipe.budget import TURNS, agent_budget
from appliance.recipe.schema import Recipe

_LEAST_CONTEXT = 8192
_LEAST_REPLY = 16
_LEAST_THINKING = 1024
_FEW_TURNS = 4


def recipe_notes(recipe: Recipe) -> list[str]:
    """Return the warnings about these settings, whichever trainer or evaluation plays the episodes."""
    notes = []
    if recipe.agent.name in ("builtin", *AGENT_PROGRAMS) and recipe.agent.max_turns <= 2:
        notes.append(
            f"{recipe.agent.name} can do little in agent.max_turns = {recipe.agent.max_turns}. "
            f"Its own budget has {agent_budget(recipe.agent.name)[TURNS]}."
        )
    # `builtin` cuts each result to a ninth of the context, so a few turns always fit.
    may_overflow = recipe.agent.name in AGENT_PROGRAMS or (
        recipe.agent.name == "builtin" and recipe.agent.max_turns > _FEW_TURNS
    )
    if may_overflow and recipe.model.context < _LEAST_CONTEXT:
        notes.append(
            f"model.context = {recipe.model.context} holds a whole episode with all its tools' output. "
            "On real tasks most will be cut off, and score 0."
        )
    least = _LEAST_THINKING if recipe.model.thinking is True else _LEAST_REPLY
    if recipe.agent.max_turn_tokens < least:
        notes.append(f"With agent.max_turn_tokens = {recipe.agent.max_turn_tokens}, most replies will be cut off.")
    if recipe.sandbox.runtime == "process":
        notes.append('sandbox.runtime = "process": model-written code runs with your rights, files and network.')
    if recipe.sandbox.runtime == "proot":
        notes.append(
            'sandbox.runtime = "proot": model-written code can reach the network, and can get out if it tries.'
        )
    if any(deployment.startswith("modal") for deployment in recipe.sandbox.swerex):
        notes.append("sandbox.swerex rents machines from Modal, which bills them until the run ends.")
    if recipe.sandbox.swerex and recipe.cluster.address:
        notes.append("With sandbox.swerex set, no sandbox runs on Ray's workers.")
    return notes
