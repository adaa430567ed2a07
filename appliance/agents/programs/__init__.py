"""Agents that are programs of their own. They run inside the sandbox, and reach the model through the gateway."""
