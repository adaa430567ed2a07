"""What an agent is given. It holds neither the hidden tests nor the fix."""

from dataclasses import dataclass
from typing import Protocol

from appliance.agents.programs.folder import check_folder
from appliance.agents.programs.program import Program
from appliance.agents.skill import read_skill
from appliance.errors import UserError
from appliance.gateway.chat import Chat
from appliance.recipe.schema import Recipe
from appliance.sandbox.client import Sandbox
from appliance.trainers.base import AGENT_PROGRAMS
from appliance.utils.plugins import load_plugin

_BUILT_IN = {
    "rewrite": "appliance.agents.rewrite:RewriteAgent",
    "builtin": "appliance.agents.builtin:BuiltinAgent",
    **{name: f"appliance.agents.programs.{name}:PROGRAM" for name in AGENT_PROGRAMS},
}
_OWN_KEYS = {"api": "pi", "command": "command", "folder": "command"}


@dataclass(frozen=True)
class Attempt:
    problem: str
    function: str
    visible_test_command: str
    chat: Chat
    sandbox: Sandbox


class Agent(Protocol):
    async def run(self, attempt: Attempt) -> None:
        """Work on the task. Whatever has changed in the sandbox afterwards is graded."""


def chosen_agent(recipe: Recipe) -> type[Agent] | Program:
    name = recipe.agent.name
    found: type[Agent] | Program = load_plugin("agent.name", name, _BUILT_IN)
    if not isinstance(found, Program) and not callable(getattr(found, "run", None)):
        raise UserError(f"agent.name = {name!r} has no `run` method.", "docs/agents.md shows what an agent needs.")
    for key, owner in _OWN_KEYS.items():
        if name != owner and getattr(recipe.agent, key) != type(recipe.agent).model_fields[key].default:
            raise UserError(
                f"agent.{key} is only for the agent `{owner}`, and agent.name is {name!r}.",
                f"Set agent.name={owner}, or remove agent.{key}.",
            )
    if name == "command" and not recipe.agent.command.strip():
        raise UserError("The agent `command` has nothing to run.", "Set agent.command to a shell command.")
    if recipe.agent.folder:
        check_folder(recipe)
    read_skill(recipe.agent.skill)
    return found


def uses_tools(name: str) -> bool:
    return name == "builtin" or name in AGENT_PROGRAMS
