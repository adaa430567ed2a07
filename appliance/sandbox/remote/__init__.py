"""Sandboxes on other machines. Each machine runs a worker, and a transport carries its standard input and output."""
