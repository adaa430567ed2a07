"""Sandboxes on other machines. Each runs a station, and a carrier brings us its standard input and output."""
