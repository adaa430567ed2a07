"""The agents that work on tasks. These three names are the supported way to write one, as docs/agents.md shows."""

from appliance.agents.attempt import Agent, Attempt
from appliance.records import Message

__all__ = ["Agent", "Attempt", "Message"]
