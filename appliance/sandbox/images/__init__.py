"""Container images: pulled from a registry, unpacked once, and shared by every run."""
