"""Playing episodes, scheduling groups of them, and comparing their rewards."""
