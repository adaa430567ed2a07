"""Fits an agent's budget to the model, and refuses a context in which no episode could work."""

from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from appliance.agents.first_prompt import COUNTABLE, MEASURED_TOKENS, counted_tokens
from appliance.errors import ApplianceError, UserError
from appliance.gateway.clients.engine import PROMPT_MARGIN
from appliance.gateway.tokens.template import ChatTemplate
from appliance.recipe.budget import (
    BUDGET_KEYS,
    CONTEXT,
    agent_budget,
    is_left_to_agent,
    with_agent_budget,
    with_defaults,
)
from appliance.recipe.schema import ModelConfig, Recipe
from appliance.trainers.model.config import HubConfig
from appliance.trainers.model.download import config_folder, model_folder
from appliance.trainers.model.positions import check_positions, positions_of

InitialSettings = Mapping[str, object]
"""The settings with which a run or an evaluation began, by recipe key. It is empty for a new one."""


def initial_settings(recipe: Recipe) -> InitialSettings:
    return {key: attrgetter(key)(recipe) for key in ("agent.name", "model.name", *BUDGET_KEYS)}


def fit_budget(recipe: Recipe, began: InitialSettings, model: Path | None = None) -> Recipe:
    """The recipe with its final budget, for local weights. Without their folder `model`, this fetches config.json."""
    kept = _as_begun(recipe, began)
    # Work that is under way goes on in its context, even in one that would be refused today.
    unchanged = kept is not None and kept.model.context == began[CONTEXT]
    positions = 0 if unchanged else _positions(recipe, model)
    recipe = kept or with_agent_budget(recipe, positions)
    check_positions(recipe.model.context, positions)
    _check_first_prompt(recipe, _first_prompt_tokens(recipe, model), positions)
    return recipe


def fit_endpoint_budget(recipe: Recipe, began: InitialSettings) -> Recipe:
    """The same for an endpoint, whose positions and tokenizer are not known."""
    recipe = _as_begun(recipe, began) or recipe
    _check_first_prompt(recipe, MEASURED_TOKENS.get(recipe.agent.name, 0), positions=0)
    return recipe


def _as_begun(recipe: Recipe, began: InitialSettings) -> Recipe | None:
    """The recipe with the budget that it began with, unless the agent or the model is another."""
    same_model = began.get("model.name", recipe.model.name) == recipe.model.name
    if not same_model or began.get("agent.name") != recipe.agent.name:
        return None
    return with_defaults(recipe, {key: began[key] for key in BUDGET_KEYS})


def _positions(recipe: Recipe, model: Path | None) -> int:
    try:
        return positions_of(HubConfig.read(model or config_folder(recipe.model)))
    except ApplianceError:
        if agent_budget(recipe.agent.name) and is_left_to_agent(recipe, CONTEXT):
            raise
        # The plan can be made without them, and the run's own download will say what is wrong.
        return 0


def _first_prompt_tokens(recipe: Recipe, model: Path | None) -> int:
    agent = recipe.agent.name
    measured = MEASURED_TOKENS.get(agent, 0)
    # Tokenizers differ by far less than this, so a roomy context is not worth the download of one.
    if agent in COUNTABLE and recipe.model.context < 2 * measured:
        with suppress(ApplianceError):
            return counted_tokens(agent, _template(recipe.model, model))
    return measured


def _template(settings: ModelConfig, model: Path | None) -> ChatTemplate:
    folder = model or model_folder(settings, lambda *_: None, weights=False)
    return ChatTemplate(folder, settings.tool_format, settings.thinking)


def _check_first_prompt(recipe: Recipe, tokens: int, positions: int) -> None:
    agent, context = recipe.agent.name, recipe.model.context
    if context > tokens + PROMPT_MARGIN:
        return
    prompt = f"The first prompt of {agent} takes about {tokens} tokens before the task"
    if 0 < positions <= tokens + PROMPT_MARGIN:
        raise UserError(
            f"{prompt}, and the model has only {positions} positions.",
            "Set model.name to a model with more, or agent.name to an agent with a shorter prompt, such as builtin.",
        )
    wanted = agent_budget(agent).get(CONTEXT, ModelConfig.model_fields["context"].default)
    raise UserError(
        f"{prompt}, so model.context = {context} leaves no room for a reply.",
        f"Raise it to hold the task and the work too, as with model.context = {min(wanted, positions or wanted)}.",
    )
