"""Why groups teach nothing. Each cause has its evidence, and the line of the recipe that would change it."""

from dataclasses import dataclass

from appliance.agents.registry import uses_tools
from appliance.health.sample import EpisodeStats
from appliance.recipe.schema import Recipe

MOST, NEARLY_ALL = 0.5, 0.9
_LEAST_RAISED = {"agent.max_turn_tokens": 64, "agent.max_turns": 10, "model.context": 512, "agent.timeout": 300}
_WARM_START_AGENTS = ("builtin", "pi")
_DEMONSTRATIONS = 200
_LONG_REPLY = 1024
"""In fewer tokens, a model that explains itself at length may not get as far as its call."""
_BROKEN = {
    "sandbox": ("sandbox.runtime", "Run `appliance doctor`. Correct what the error names, or change sandbox.runtime."),
    "grader": ("tasks.source", "Correct the tasks of tasks.source. `appliance tasks check` gives the reason for each."),
    "engine": ("model.context", "See `appliance logs --trainer`. If memory ran out, lower model.context."),
    "agent": ("agent.name", "Correct the agent, or change agent.name. `appliance episodes` shows what it said."),
}


@dataclass(frozen=True)
class Cause:
    name: str
    evidence: str
    key: str
    fix: str


def broken(part: str, evidence: str) -> Cause:
    return Cause(f"broken_{part}", evidence, *_BROKEN[part])


def failing_part(sample: EpisodeStats) -> Cause:
    ((part, count),) = sample.failures.most_common(1)
    tried = sample.episodes + sample.failures.total()
    return broken(part, f"The {part} failed in {count} of {tried} episodes. The last error: {sample.last_error[part]}")


def obstacle(sample: EpisodeStats, recipe: Recipe, share: float) -> Cause | None:
    """What kept at least `share` of the episodes from a fair attempt."""
    of_all = f"of {sample.episodes} episodes"
    if sample.masked and not sample.mixed and sample.share(sample.masked.total() + sample.cut_off.total()) >= share:
        ((key, _),) = sample.masked.most_common(1)
        evidence = f"train.mask_unfinished left out every episode of the mixed groups. Most met {setting(recipe, key)}."
        return Cause("budget_too_small", evidence, key, f"{raising(recipe, key)} Or set train.mask_unfinished = false.")
    # The built-in agent nudges a model that calls nothing until its turns are spent, so this comes before the limits.
    if uses_tools(recipe.agent.name) and recipe.agent.name != "command":
        explains_limits = sample.share(sample.cut_off.total()) >= share and 2 * sample.without_call > sample.episodes
        if sample.share(sample.without_call) >= share or explains_limits:
            return _no_call(sample, recipe)
    if sample.cut_off and sample.share(sample.cut_off.total()) >= share:
        ((key, count),) = sample.cut_off.most_common(1)
        evidence = (
            f"{sample.cut_off.total()} {of_all} were cut off unsolved, {count} of them by {setting(recipe, key)}."
        )
        return Cause("budget_too_small", evidence, key, raising(recipe, key))
    return None


def _no_call(sample: EpisodeStats, recipe: Recipe) -> Cause:
    """The cause when most episodes have no tool call that could be read."""
    of_all = f"of {sample.episodes} episodes"
    if 2 * sample.misspelt >= sample.without_call:
        other = "qwen3_coder" if recipe.model.tool_format == "hermes" else "hermes"
        return Cause(
            "wrong_tool_format",
            f"In {sample.misspelt} {of_all}, the model tried to call a tool and no call could be read.",
            "model.tool_format",
            f'Set model.tool_format to the one that its replies show, such as model.tool_format = "{other}". '
            f"If they show none, the model must be taught. {_warm_start_advice(recipe)}",
        )
    evidence = f"In {sample.without_call} {of_all}, the model never called a tool."
    fix = (
        f"{_warm_start_advice(recipe)} Or set model.name to a model that was taught to use tools, "
        'or agent.name = "rewrite", which needs none.'
    )
    if sample.rambling:
        evidence += f" In {sample.rambling} of them it wrote on until it was cut off, without beginning a call."
        if recipe.agent.max_turn_tokens < _LONG_REPLY:
            limit = setting(recipe, "agent.max_turn_tokens")
            fix += f" Raise {limit} only if `appliance episodes` shows replies that make sense."
    key = "warm_start.demonstrations" if recipe.agent.name in _WARM_START_AGENTS else "model.name"
    return Cause("never_calls_a_tool", evidence, key, fix)


def _warm_start_advice(recipe: Recipe) -> str:
    if count := recipe.warm_start.demonstrations:
        return (
            f"The warm start of {count} demonstrations was not enough. Raise it in a new run, "
            f"as with warm_start.demonstrations = {max(2 * count, _DEMONSTRATIONS)}."
        )
    agents = "" if recipe.agent.name in _WARM_START_AGENTS else f" and the agent {' or '.join(_WARM_START_AGENTS)}"
    return (
        "A warm start teaches the tools from the tasks' gold patches: "
        f"start a new run with warm_start.demonstrations = {_DEMONSTRATIONS}{agents}."
    )


def flat_cause(sample: EpisodeStats, recipe: Recipe) -> Cause:
    """For groups of which none had mixed rewards."""
    solved = f"{sample.solved} of {sample.episodes} episodes were solved"
    if 2 * sample.all_solved > sample.groups:
        fix = "Set tasks.source to harder tasks, or leave the easy ones out with tasks.exclude."
        return Cause("tasks_too_easy", f"{solved}.", "tasks.source", fix + _warmer(recipe))
    if found := obstacle(sample, recipe, MOST) or (obstacle(sample, recipe, 0) if sample.masked else None):
        return found
    evidence = f"{solved}, and {sample.flags['empty_patch']} changed no file."
    fix = "Set tasks.source to easier tasks, or model.name to a stronger model, or raise train.group_size."
    return Cause("tasks_too_hard", evidence, "tasks.source", fix + _warmer(recipe))


def setting(recipe: Recipe, key: str) -> str:
    return f"{key} = {_value(recipe, key):.10g}"


def raising(recipe: Recipe, key: str) -> str:
    factor = 4 if key == "agent.max_turn_tokens" else 2
    raised = max(factor * _value(recipe, key), _LEAST_RAISED[key])
    return f"Raise it, as with {key} = {raised:.10g}."


def _value(recipe: Recipe, key: str) -> float:
    table, _, name = key.partition(".")
    return float(getattr(getattr(recipe, table), name))


def _warmer(recipe: Recipe) -> str:
    cold = recipe.train.temperature < 0.5
    return f" With {setting(recipe, 'train.temperature')}, the episodes of a group hardly differ." if cold else ""
