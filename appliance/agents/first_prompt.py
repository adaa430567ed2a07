"""How many tokens an agent's first prompt takes before the task has added any."""

from appliance.agents import builtin, rewrite
from appliance.agents.builtin_tools import TOOLS
from appliance.gateway.messages import ChatMessage
from appliance.gateway.tokens.template import ChatTemplate

_OPENINGS = {
    "rewrite": ([ChatMessage("system", rewrite.SYSTEM_PROMPT.content), ChatMessage("user", "")], ()),
    "builtin": ([ChatMessage("system", builtin.SYSTEM_PROMPT.format(root="")), ChatMessage("user", "")], TOOLS),
}
"""The messages and tools of each built-in agent. A program's is known only once it runs."""


def count_first_prompt(agent: str, template: ChatTemplate) -> int:
    """Count the first prompt of a built-in agent that is no program, in the model's own template and tokens."""
    messages, tools = _OPENINGS[agent]
    return len(template.opening(messages, tools=tools))
