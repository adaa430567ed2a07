"""The test runners that the grader knows. `base` defines what a runner provides, and `registry` lists them."""
