"""The interface of an agent that a user writes as a Python class."""

from dataclasses import dataclass
from typing import Protocol

from appliance.gateway.chat import Chat
from appliance.sandbox.client import Sandbox


@dataclass(frozen=True)
class Attempt:
    """What an agent is given for one episode. It holds neither the hidden tests nor the fix."""

    problem: str
    function: str
    visible_test_command: str
    chat: Chat
    sandbox: Sandbox


class Agent(Protocol):
    """An agent written in Python. A new instance is made for each episode."""

    async def run(self, attempt: Attempt) -> None:
        """Work on the task. Whatever has changed in the sandbox afterwards is graded."""
