"""The code that runs inside a sandbox. It uses only the standard library."""
