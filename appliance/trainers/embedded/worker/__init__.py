"""The embedded trainer: a sampler and an optimizer in one process, on the CPU or on one CUDA GPU."""
