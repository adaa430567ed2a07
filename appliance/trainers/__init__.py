"""The trainer back ends, one folder each, and what they share: the plan, the wire, checkpoints and export."""
