"""Turning a run's checkpoint into a Hugging Face model, and publishing it."""
