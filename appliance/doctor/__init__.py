"""The `doctor` command's checks of a machine: quick ones, and a small real run with a report."""
