"""The environment variables that tune the allocator and oneDNN for training on a CPU. This file imports no torch."""

CPU_VARIABLES = {
    # Otherwise each large tensor is mapped and unmapped, and its pages fault anew. The trainer trims now and then.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 28),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 29),
    # Each thread's own heap would keep its own high-water mark.
    "MALLOC_ARENA_MAX": "1",
    # oneDNN keeps a kernel for each shape that it has seen, and the number of tokens is seldom the same.
    "LRU_CACHE_CAPACITY": "64",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
}
