"""The starter tasks, which are built by injecting bugs into small functions of our own."""
