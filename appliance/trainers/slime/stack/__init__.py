"""The GPU stack that Slime runs in: where it comes from, and how a command starts inside it."""
