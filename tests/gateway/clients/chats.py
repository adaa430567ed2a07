from appliance.gateway.chat import Chat
from appliance.gateway.session import Budget
from appliance.gateway.tokens.session import EngineSession


def chat_with(engine, template, turn_tokens, temperature=0.0, context=512, key="key"):
    """Also returns the list that gets its turns."""
    turns = []
    return Chat(EngineSession(engine, template, Budget(context, 9, turn_tokens, temperature), key, turns.append)), turns
