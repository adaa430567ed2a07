"""Widgets that draw only their visible lines, and never read text from outside as markup or escape codes."""
