"""One detached process for each run. It sets the run up, plays its episodes and gives the trainer its orders."""
