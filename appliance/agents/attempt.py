"""What an agent is given. It holds neither the hidden tests nor the fix."""

from dataclasses import dataclass
from typing import Protocol

from appliance.errors import UserError
from appliance.gateway.chat import Chat
from appliance.plugins import load_plugin
from appliance.sandbox.client import Sandbox

_BUILT_IN = {"rewrite": "appliance.agents.rewrite:RewriteAgent"}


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


def agent_class(name: str) -> type[Agent]:
    found: type[Agent] = load_plugin("agent.name", name, _BUILT_IN)
    if not callable(getattr(found, "run", None)):
        raise UserError(f"agent.name = {name!r} has no `run` method.", "docs/agents.md shows what an agent needs.")
    return found
