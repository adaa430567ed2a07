"""A task's repository inside a sandbox: copying it, applying patches, and capturing the agent's changes."""
