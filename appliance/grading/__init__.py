"""From a patch to a verdict."""
