"""The machine's GPUs, cores, memory and disk: what it has, what is in use, and who holds each GPU."""
