"""The Textual interface. It reads the run store, and nothing that it does can affect the run."""
