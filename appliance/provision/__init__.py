"""Makes a plan runnable. Each step is atomic, skipped when done, and safe to interrupt."""
