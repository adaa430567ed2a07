"""The Slime back end: Megatron trains and SGLang samples, on separate GPUs."""
