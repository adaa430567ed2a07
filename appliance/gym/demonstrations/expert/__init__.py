"""Demonstrations from gold patches: a scripted expert takes the model's place in a real episode."""
