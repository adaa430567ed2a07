"""Reading tasks. `loading` reads the rows of a file, and a format turns each row into a task."""
