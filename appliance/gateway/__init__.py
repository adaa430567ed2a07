"""Between an agent's messages and the engine's tokens. What was sampled is kept, and never tokenized again."""
