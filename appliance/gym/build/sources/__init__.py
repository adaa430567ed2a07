"""The sources of candidate bugs, with one module for each name that `--sources` takes."""
