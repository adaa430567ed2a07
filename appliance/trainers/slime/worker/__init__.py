"""The process that drives Slime. It runs inside the GPU stack, and needs only that stack and the standard library."""
