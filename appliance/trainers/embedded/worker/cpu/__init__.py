"""Optimisations that make the embedded trainer fast on a CPU."""
