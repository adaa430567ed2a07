"""`gym build`: making tasks from a project whose tests pass."""
