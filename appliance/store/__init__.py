"""A run's folder and its SQLite store. The supervisor is the only writer; anything may read."""
