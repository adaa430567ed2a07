"""The terminal UI, built on Textual. It reads a run's store, and steers the run only through its control socket."""
