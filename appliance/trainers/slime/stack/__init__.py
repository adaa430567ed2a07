"""The GPU stack that Slime runs in (PyTorch, SGLang, Megatron): where it comes from, and how a command starts in it."""
