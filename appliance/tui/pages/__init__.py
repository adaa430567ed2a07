"""The pages of the TUI, one in each file. A page may open a more detailed one, and reaches the app as a `PageHost`."""
