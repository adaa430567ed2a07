"""`gym skill`: searching for a skill file that improves an agent without training."""
