"""The bridge to Slime. It runs inside the GPU stack, and needs nothing but that stack and the standard library."""
