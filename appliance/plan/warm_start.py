"""The warm start's part of a plan."""

from appliance.recipe.schema import Recipe


def warm_start_steps(recipe: Recipe) -> dict[str, str]:
    """The titles of the warm start's set-up steps, by name and in order."""
    if not (count := recipe.warm_start.demonstrations):
        return {}
    steps = {"demonstrate": f"Demonstrate the gold patches (about {count} episodes)"}
    if recipe.eval.enabled:
        steps["cold"] = "Evaluate the model before its warm start"
    return steps | {"finetune": "Fine-tune on the demonstrations"}
