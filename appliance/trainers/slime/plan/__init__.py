"""Planning a Slime run: the GPU split, the parallelism, the engines and the command line."""
