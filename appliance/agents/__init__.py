"""Who acts in an episode. These names are the supported way to write an agent; docs/agents.md shows how."""

from appliance.agents.attempt import Agent, Attempt
from appliance.records import Message

__all__ = ["Agent", "Attempt", "Message"]
