"""Reporting a run to the outside: its metrics to Weights & Biases and TensorBoard, and its ending to a webhook.

The supervisor keeps one child process for each sink (`reporters`). That process (`process`) reads the store, and copies
each step, evaluation and alert (`sync`, `entries`) to its sink.
"""
