"""The Textual interface. It reads the run store, and steers a run only through its control socket."""
