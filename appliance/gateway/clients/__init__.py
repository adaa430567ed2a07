"""Clients of the servers that run a model: inference engines, and OpenAI-compatible endpoints."""
