"""What this machine has, or what a file says that another one has."""
