"""Reading tasks. `loading` opens a source, `rows` reads its files, and a format turns each row into a task."""
