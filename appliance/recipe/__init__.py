"""Recipes: their keys (`schema`), and reading them from files and the command line (`loading`)."""
