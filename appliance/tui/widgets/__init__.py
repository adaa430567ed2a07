"""Widgets that draw only their visible lines, and that show outside text as text."""
