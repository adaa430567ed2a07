"""Evaluations: scoring a model or an endpoint on held-out tasks, and comparing two scores.

`options` turns a command line into a recipe and a `target`, `evaluator` plays the episodes, and `results` sums them up.
A run's own evaluations are played by `supervisor.scheduled_eval`. They share `conditions`, which says when two scores
compare, and `best` keeps the checkpoint of the highest.
"""
