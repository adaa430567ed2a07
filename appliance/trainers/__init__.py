"""Trainers are separate processes. They know the engine wire and the trainer wire, and nothing else of a run."""
