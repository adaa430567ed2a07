"""The causes for which groups give no gradient. Each has its evidence, and the recipe key that would change it."""

from dataclasses import dataclass

from appliance.health.stats import EpisodeStats
from appliance.recipe.agent_traits import AGENT_TRAITS, agent_traits
from appliance.recipe.schema import Recipe

MOST = 0.5
NEARLY_ALL = 0.9
_LEAST_ADVISED = {"agent.max_turn_tokens": 64, "agent.max_turns": 10, "model.context": 512, "agent.timeout": 300}
"""The lowest value to which each limit is advised to be raised."""
_WARM_START_AGENTS = tuple(name for name, traits in AGENT_TRAITS.items() if traits.has_expert)
_ADVISED_DEMONSTRATIONS = 200
_LONG_REPLY_TOKENS = 1024
"""In fewer tokens, a model that explains itself at length may not get as far as its tool call."""
_LOW_TEMPERATURE = 0.5
_KEY_AND_FIX_BY_PART = {
    "sandbox": ("sandbox.runtime", "Run `appliance doctor`. Correct what the error names, or change sandbox.runtime."),
    "grader": ("tasks.source", "Correct the tasks of tasks.source. `appliance tasks check` gives the reason for each."),
    "engine": ("model.context", "See `appliance logs --trainer`. If memory ran out, lower model.context."),
    "agent": ("agent.name", "Correct the agent, or change agent.name. `appliance episodes` shows what it said."),
}


@dataclass(frozen=True)
class Cause:
    """A diagnosis of why a run does not learn, with the recipe key to change and the advice for the user."""

    name: str
    evidence: str
    key: str
    fix: str


def broken_part_cause(part: str, evidence: str) -> Cause:
    """Return the cause that blames `part`, which is `sandbox`, `grader`, `engine` or `agent`."""
    key, fix = _KEY_AND_FIX_BY_PART[part]
    return Cause(f"broken_{part}", evidence, key, fix)


def infrastructure_cause(stats: EpisodeStats) -> Cause:
    """Return the cause that blames the part with the most infrastructure errors."""
    part, count = stats.failures.most_common(1)[0]
    tried = stats.episodes + stats.failures.total()
    evidence = f"The {part} failed in {count} of {tried} episodes. The last error: {stats.last_error[part]}"
    return broken_part_cause(part, evidence)


def find_obstacle(stats: EpisodeStats, recipe: Recipe, share: float) -> Cause | None:
    """Return what kept at least `share` of the episodes from a fair attempt, if anything did."""
    cut_off = stats.cut_off.total()
    if stats.masked and not stats.mixed and stats.share(stats.masked.total() + cut_off) >= share:
        key, _ = stats.masked.most_common(1)[0]
        limit = setting_text(recipe, key)
        evidence = f"train.mask_unfinished left out every episode of the mixed groups. Most met {limit}."
        fix = f"{advice_to_raise(recipe, key)} Or set train.mask_unfinished = false."
        return Cause("budget_too_small", evidence, key, fix)
    # The built-in agent nudges a model that calls nothing until its turns are spent, so this comes before the limits.
    if agent_traits(recipe.agent.name).needs_tool_calls:
        explains_limits = stats.share(cut_off) >= share and 2 * stats.without_call > stats.episodes
        if stats.share(stats.without_call) >= share or explains_limits:
            return _no_call_cause(stats, recipe)
    if stats.cut_off and stats.share(cut_off) >= share:
        key, count = stats.cut_off.most_common(1)[0]
        limit = setting_text(recipe, key)
        evidence = f"{cut_off} of {stats.episodes} episodes were cut off unsolved, {count} of them by {limit}."
        return Cause("budget_too_small", evidence, key, advice_to_raise(recipe, key))
    return None


def equal_rewards_cause(stats: EpisodeStats, recipe: Recipe) -> Cause:
    """Return the likeliest cause for groups of which none had mixed rewards."""
    solved = f"{stats.solved} of {stats.episodes} episodes were solved"
    if 2 * stats.all_solved > stats.groups:
        fix = "Set tasks.source to harder tasks, or leave the easy ones out with tasks.exclude."
        return Cause("tasks_too_easy", f"{solved}.", "tasks.source", fix + _temperature_advice(recipe))
    obstacle = find_obstacle(stats, recipe, MOST)
    if not obstacle and stats.masked:
        obstacle = find_obstacle(stats, recipe, share=0)
    if obstacle:
        return obstacle
    evidence = f"{solved}, and {stats.flags['empty_patch']} changed no file."
    fix = "Set tasks.source to easier tasks, or model.name to a stronger model, or raise train.group_size."
    return Cause("tasks_too_hard", evidence, "tasks.source", fix + _temperature_advice(recipe))


def setting_text(recipe: Recipe, key: str) -> str:
    """Return `key = value` for a numeric recipe key."""
    return f"{key} = {_value(recipe, key):.10g}"


def advice_to_raise(recipe: Recipe, key: str) -> str:
    """Return a sentence that suggests a higher value for one of an episode's limits."""
    factor = 4 if key == "agent.max_turn_tokens" else 2
    advised = max(factor * _value(recipe, key), _LEAST_ADVISED[key])
    return f"Raise it, as with {key} = {advised:.10g}."


def _no_call_cause(stats: EpisodeStats, recipe: Recipe) -> Cause:
    """Return the cause when most episodes have no tool call that could be read."""
    of_all = f"of {stats.episodes} episodes"
    if 2 * stats.only_malformed_calls >= stats.without_call:
        other = "qwen3_coder" if recipe.model.tool_format == "hermes" else "hermes"
        evidence = (
            f"In {stats.only_malformed_calls} {of_all}, the model tried to call a tool and no call could be read."
        )
        fix = (
            f'Set model.tool_format to the one that its replies show, such as model.tool_format = "{other}". '
            f"If they show none, the model must be taught. {_warm_start_advice(recipe)}"
        )
        return Cause("wrong_tool_format", evidence, "model.tool_format", fix)
    evidence = f"In {stats.without_call} {of_all}, the model never called a tool."
    fix = (
        f"{_warm_start_advice(recipe)} Or set model.name to a model that was taught to use tools, "
        'or agent.name = "rewrite", which needs none.'
    )
    if stats.rambling:
        evidence += f" In {stats.rambling} of them it wrote on until it was cut off, without beginning a call."
        if recipe.agent.max_turn_tokens < _LONG_REPLY_TOKENS:
            limit = setting_text(recipe, "agent.max_turn_tokens")
            fix += f" Raise {limit} only if `appliance episodes` shows replies that make sense."
    key = "warm_start.demonstrations" if agent_traits(recipe.agent.name).has_expert else "model.name"
    return Cause("never_calls_a_tool", evidence, key, fix)


def _warm_start_advice(recipe: Recipe) -> str:
    if count := recipe.warm_start.demonstrations:
        return (
            f"The warm start of {count} demonstrations was not enough. Raise it in a new run, "
            f"as with warm_start.demonstrations = {max(2 * count, _ADVISED_DEMONSTRATIONS)}."
        )
    agents = "" if agent_traits(recipe.agent.name).has_expert else f" and the agent {' or '.join(_WARM_START_AGENTS)}"
    return (
        "A warm start teaches the tools from the tasks' gold patches: "
        f"start a new run with warm_start.demonstrations = {_ADVISED_DEMONSTRATIONS}{agents}."
    )


def _temperature_advice(recipe: Recipe) -> str:
    if recipe.train.temperature >= _LOW_TEMPERATURE:
        return ""
    return f" With {setting_text(recipe, 'train.temperature')}, the episodes of a group hardly differ."


def _value(recipe: Recipe, key: str) -> float:
    table, _, name = key.partition(".")
    return float(getattr(getattr(recipe, table), name))
