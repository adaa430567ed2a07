"""Small tools that any package may use: files, locks, processes, retries, hashing and safe text."""
