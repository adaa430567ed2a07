"""Checking a machine: at a glance, or with a small real run."""
