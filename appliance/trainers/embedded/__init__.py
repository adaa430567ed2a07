"""The embedded back end: one process samples and trains, on the CPU or on one GPU."""
