"""A recipe fitted to a machine. Computing a plan changes nothing."""
